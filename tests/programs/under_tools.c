// A correct client and server for sanitizers and valgrind. Every buffer and result starts uninitialised, and is then
// branched on. Two threads post to one QP, and a third polls. With an argument it makes that mistake afterwards.
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition) \
    if (!(condition)) printf("line %d failed\n", __LINE__), exit(3)

enum { messages = 200, large = 65536 };

struct offer {
    uint64_t address;
    uint32_t key;
    uint32_t unused;
};

static struct rdma_event_channel* channel;
static struct rdma_cm_id* id;
static struct ibv_cq* cq;
static struct ibv_mr* local;
static struct ibv_mr* exposed;
static struct offer peer;

static unsigned char* slot(int number) { return (unsigned char*)local->addr + (size_t)number * large; }
static int size_of(int message) { return message % 10 == 0 ? large : 1 + message; }

static void await_event(enum rdma_cm_event_type type) {
    struct rdma_cm_event* event;
    REQUIRE(rdma_get_cm_event(channel, &event) == 0 && event->event == type && event->status == 0);
    id = event->id;
    if (event->param.conn.private_data_len >= sizeof peer) memcpy(&peer, event->param.conn.private_data, sizeof peer);
    rdma_ack_cm_event(event);
}

static struct ibv_mr* register_fresh(struct ibv_pd* pd, size_t size, int access) {
    struct ibv_mr* const mr = ibv_reg_mr(pd, malloc(size), size, IBV_ACCESS_LOCAL_WRITE | access);
    REQUIRE(mr != NULL && mr->length == size && mr->lkey != 0);
    return mr;
}

static void query(void) {
    struct ibv_device_attr_ex device;
    struct ibv_port_attr port;
    union ibv_gid gid;
    struct ibv_qp_attr now;
    struct ibv_qp_init_attr made;
    REQUIRE(ibv_query_device_ex(id->verbs, NULL, &device) == 0 && device.orig_attr.max_qp > 0);
    REQUIRE(ibv_query_port(id->verbs, 1, &port) == 0 && port.state == IBV_PORT_ACTIVE);
    REQUIRE(ibv_query_gid(id->verbs, 1, 0, &gid) == 0 && gid.raw[15] == 1);
    REQUIRE(ibv_query_qp(id->qp, &now, IBV_QP_STATE, &made) == 0 && now.qp_state == IBV_QPS_INIT && made.recv_cq == cq);
}

static void connect_by(int (*call)(struct rdma_cm_id*, struct rdma_conn_param*), int receives) {
    struct ibv_pd* const pd = ibv_alloc_pd(id->verbs);
    cq = ibv_create_cq(id->verbs, 2 * messages, NULL, NULL, 0);
    struct ibv_qp_init_attr shape = {NULL, cq, cq, NULL, {messages, messages, 1, 1, 0}, IBV_QPT_RC, 1};
    REQUIRE(cq->cqe >= messages && rdma_create_qp(id, pd, &shape) == 0 && id->qp->qp_num > 1);
    query();
    local = register_fresh(pd, (size_t)(messages + 1) * large, 0);
    exposed = register_fresh(pd, large, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
    for (int number = 0; number < receives; ++number) {
        struct ibv_sge sge = {(uintptr_t)slot(number), large, local->lkey};
        struct ibv_recv_wr wr = {number, NULL, &sge, 1};
        struct ibv_recv_wr* bad;
        REQUIRE(ibv_post_recv(id->qp, &wr, &bad) == 0);
    }
    struct offer offer = {(uintptr_t)exposed->addr, exposed->rkey, 0};
    struct rdma_conn_param terms = {&offer, sizeof offer, 1, 1, 0, 7, 7, 0, 0};
    REQUIRE(call(id, &terms) == 0);
    await_event(RDMA_CM_EVENT_ESTABLISHED);
}

// The fields that this opcode does not use stay unset, as in most programs.
static void post(enum ibv_wr_opcode opcode, int number, int size) {
    struct ibv_sge sge = {(uintptr_t)slot(number), size, local->lkey};
    struct ibv_send_wr wr;
    struct ibv_send_wr* bad;
    wr.wr_id = number, wr.next = NULL, wr.sg_list = &sge, wr.num_sge = 1, wr.opcode = opcode, wr.send_flags = 0;
    if (opcode != IBV_WR_SEND) wr.wr.rdma.remote_addr = peer.address, wr.wr.rdma.rkey = peer.key;
    REQUIRE(ibv_post_send(id->qp, &wr, &bad) == 0);
}

static struct ibv_wc complete(void) {
    struct ibv_wc done;
    while (ibv_poll_cq(cq, 1, &done) == 0) usleep(100);
    REQUIRE(done.status == IBV_WC_SUCCESS && done.qp_num == id->qp->qp_num);
    return done;
}

static void require_all(const unsigned char* bytes, int size, int value) {
    for (int at = 0; at < size; ++at) REQUIRE(bytes[at] == value);
}

static void* send_half(void* first) {
    for (int number = first != NULL; number < messages; number += 2) {
        memset(slot(number), number, size_of(number));
        post(IBV_WR_SEND, number, size_of(number));
    }
    return NULL;
}

static void serve(int ready) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    struct rdma_cm_id* const listener = id;
    REQUIRE(rdma_bind_addr(id, (struct sockaddr*)&address) == 0 && rdma_listen(id, 1) == 0);
    const int port = ntohs(rdma_get_src_port(id));
    REQUIRE(write(ready, &port, sizeof port) == sizeof port);
    await_event(RDMA_CM_EVENT_CONNECT_REQUEST);
    connect_by(rdma_accept, messages);
    for (int count = 0; count < messages; ++count) {
        const struct ibv_wc done = complete();
        const int number = *slot((int)done.wr_id);
        REQUIRE((int)done.byte_len == size_of(number));
        require_all(slot((int)done.wr_id), size_of(number), number);
    }
    require_all(exposed->addr, large, 7);
    await_event(RDMA_CM_EVENT_DISCONNECTED);
    rdma_destroy_id(listener);
}

static void call(int ready) {
    int port;
    char service[8];
    struct rdma_addrinfo* found;
    REQUIRE(read(ready, &port, sizeof port) == sizeof port && snprintf(service, sizeof service, "%d", port) > 0);
    const struct rdma_addrinfo hints = {.ai_flags = RAI_NUMERICHOST, .ai_port_space = RDMA_PS_TCP};
    REQUIRE(rdma_getaddrinfo("127.0.0.1", service, &hints, &found) == 0 && found->ai_dst_addr->sa_family == AF_INET);
    REQUIRE(rdma_resolve_addr(id, NULL, found->ai_dst_addr, 2000) == 0);
    rdma_freeaddrinfo(found);
    await_event(RDMA_CM_EVENT_ADDR_RESOLVED);
    REQUIRE(rdma_resolve_route(id, 2000) == 0);
    await_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
    connect_by(rdma_connect, 0);

    memset(slot(0), 7, large);
    post(IBV_WR_RDMA_WRITE, 0, large);
    post(IBV_WR_RDMA_READ, messages, large);
    complete(), complete();
    require_all(slot(messages), large, 7);
    pthread_t senders[2];
    for (int half = 0; half < 2; ++half) pthread_create(&senders[half], NULL, send_half, half ? senders : NULL);
    // A completion hands the buffer from the thread that filled it to this one.
    for (int count = 0; count < messages; ++count) *slot((int)complete().wr_id) = 0;
    for (int half = 0; half < 2; ++half) pthread_join(senders[half], NULL);
    REQUIRE(rdma_disconnect(id) == 0);
}

static void* scribble(void* word) { return ++*(volatile int*)word, NULL; }

static void make_mistake(const char* kind) {
    int* volatile word = malloc(sizeof *word);
    pthread_t threads[2];
    if (strcmp(kind, "unset") == 0 && *word == 12345) puts("a guess");
    for (int each = 0; each < 2 && strcmp(kind, "race") == 0; ++each)
        pthread_create(&threads[each], NULL, scribble, word);
    for (int each = 0; each < 2 && strcmp(kind, "race") == 0; ++each) pthread_join(threads[each], NULL);
    free(word);
    if (strcmp(kind, "freed") == 0) scribble(word);
}

int main(int count, char** arguments) {
    int ready[2];
    REQUIRE(pipe(ready) == 0);
    const pid_t server = fork();
    channel = rdma_create_event_channel();
    REQUIRE(channel != NULL && channel->fd >= 0 && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
    server == 0 ? serve(ready[1]) : call(ready[0]);
    struct ibv_pd* const pd = local->pd;
    void* const buffers[] = {local->addr, exposed->addr};
    rdma_destroy_qp(id);
    REQUIRE(ibv_dereg_mr(local) == 0 && ibv_dereg_mr(exposed) == 0 && ibv_destroy_cq(cq) == 0);
    REQUIRE(ibv_dealloc_pd(pd) == 0 && rdma_destroy_id(id) == 0);
    rdma_destroy_event_channel(channel);
    free(buffers[0]), free(buffers[1]);
    int status = 0;
    if (server == 0) return 0;
    REQUIRE(waitpid(server, &status, 0) == server && status == 0);
    puts("every byte right"), fflush(stdout);
    if (count > 1) make_mistake(arguments[1]);
    return 0;
}
