// The verbs that rdma-core added from 59 on. It is built against a current rdma-core's own headers.
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define REQUIRE(condition)                                                      \
    do {                                                                        \
        errno = 0;                                                              \
        if (!(condition)) {                                                     \
            printf("line %d: not %s; errno %d\n", __LINE__, #condition, errno); \
            exit(1);                                                            \
        }                                                                       \
    } while (0)

enum { size = 5 * 4096, all_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static struct ibv_qp* qp_connected_to_itself(struct ibv_pd* pd) {
    struct ibv_cq* const cq = ibv_create_cq(pd->context, 4, NULL, NULL, 0);
    struct ibv_qp_init_attr shape = {.send_cq = cq, .recv_cq = cq, .cap = {2, 2, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp* const qp = cq != NULL ? ibv_create_qp(pd, &shape) : NULL;
    REQUIRE(qp != NULL);
    struct ibv_qp_attr wanted = {.path_mtu = IBV_MTU_1024,
                                 .dest_qp_num = qp->qp_num,
                                 .qp_access_flags = all_access,
                                 .ah_attr = {.grh.hop_limit = 64, .is_global = 1, .port_num = 1},
                                 .port_num = 1,
                                 .timeout = 20,
                                 .retry_cnt = 7};
    REQUIRE(ibv_query_gid(pd->context, 1, 0, &wanted.ah_attr.grh.dgid) == 0);
    const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                        IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
    };
    for (wanted.qp_state = IBV_QPS_INIT; wanted.qp_state <= IBV_QPS_RTS; ++wanted.qp_state)
        REQUIRE(ibv_modify_qp(qp, &wanted, IBV_QP_STATE | masks[wanted.qp_state]) == 0);
    return qp;
}

static struct ibv_wc write_to(struct ibv_qp* qp, struct ibv_sge source, uint64_t target, uint32_t rkey) {
    struct ibv_send_wr request = {.sg_list = &source,
                                  .num_sge = 1,
                                  .opcode = IBV_WR_RDMA_WRITE,
                                  .send_flags = IBV_SEND_SIGNALED,
                                  .wr.rdma = {target, rkey}};
    struct ibv_send_wr* refused = NULL;
    REQUIRE(ibv_post_send(qp, &request, &refused) == 0);
    struct ibv_wc completion;
    for (const time_t end = time(NULL) + 30; ibv_poll_cq(qp->send_cq, 1, &completion) != 1;) REQUIRE(time(NULL) < end);
    return completion;
}

static void check_port_speed(struct ibv_context* context) {
    uint64_t speed = 0;
    // 100 Gb/s, as ibv_devinfo and sysfs say.
    REQUIRE(ibv_query_port_speed(context, 1, &speed) == 0 && speed == 1000);
    REQUIRE(ibv_query_port_speed(context, 2, &speed) == EINVAL);
    REQUIRE(ibv_query_port_speed(context, 257, &speed) == EINVAL);
}

static void check_what_is_unsupported(struct ibv_qp* qp) {
    struct ibv_dmah_init_attr handle = {0};
    struct ibv_comp_cntr_init_attr counter = {0};
    struct ibv_qp_attach_comp_cntr_attr attachment = {0};
    struct ibv_comp_cntr_caps capabilities = {.max_counters = 1};
    struct ibv_mr_init_attr dma_buf = {
        .length = size, .comp_mask = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA};
    REQUIRE(ibv_alloc_dmah(qp->context, &handle) == NULL && errno == EOPNOTSUPP);
    REQUIRE(ibv_create_comp_cntr(qp->context, &counter) == NULL && errno == EOPNOTSUPP);
    REQUIRE(ibv_qp_attach_comp_cntr(qp, NULL, &attachment) == EOPNOTSUPP);
    REQUIRE(ibv_query_comp_cntr_caps(qp->context, &capabilities) == EOPNOTSUPP && capabilities.max_counters == 0);
    REQUIRE(ibv_reg_mr_ex(qp->pd, &dma_buf) == NULL && errno == EOPNOTSUPP);
}

static void check_registration(struct ibv_qp* qp) {
    struct ibv_buf* buffer = NULL;
    char* const source = ibv_alloc_buf(qp->pd, size, &buffer);
    REQUIRE(source != NULL);
    for (int i = 0; i < size; ++i) source[i] = (char)(i % 251);
    REQUIRE(ibv_export_buf_dmabuf_fd(buffer) == -1 && errno == ENODATA);
    REQUIRE(ibv_reg_buf_mr(qp->pd, buffer, source + 1, size, all_access) == NULL && errno == EINVAL);
    struct ibv_mr* const source_mr = ibv_reg_buf_mr(qp->pd, buffer, source, size, all_access);

    static char target[size];
    struct ibv_mr_init_attr wanted = {.length = size,
                                      .access = all_access,
                                      .comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA,
                                      .iova = 0x10000000 + (uintptr_t)target % 4096,
                                      .addr = target};
    struct ibv_mr* const target_mr = ibv_reg_mr_ex(qp->pd, &wanted);
    REQUIRE(source_mr != NULL && target_mr != NULL);

    struct ibv_sge whole = {(uintptr_t)source, size, source_mr->lkey};
    REQUIRE(write_to(qp, whole, wanted.iova, target_mr->rkey).status == IBV_WC_SUCCESS);
    REQUIRE(memcmp(source, target, size) == 0);

    REQUIRE(ibv_dereg_mr(source_mr) == 0);
    const struct ibv_wc failed = write_to(qp, whole, wanted.iova, target_mr->rkey);
    REQUIRE(failed.status == IBV_WC_LOC_PROT_ERR);
    printf("a deregistered key gives vendor_err %u\n", failed.vendor_err);
    ibv_free_buf(buffer);
}

int main(void) {
    struct ibv_device** const list = ibv_get_device_list(NULL);
    REQUIRE(list != NULL && list[0] != NULL);
    struct ibv_context* const context = ibv_open_device(list[0]);
    REQUIRE(context != NULL);
    struct ibv_pd* const pd = ibv_alloc_pd(context);
    REQUIRE(pd != NULL);
    struct ibv_qp* const qp = qp_connected_to_itself(pd);
    check_port_speed(context);
    check_what_is_unsupported(qp);
    check_registration(qp);
    return 0;
}
