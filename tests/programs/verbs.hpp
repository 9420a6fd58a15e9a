// Small helpers for test programs that use the real libibverbs API.
#pragma once

#include <infiniband/verbs.h>
#include <poll.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace verbs {

using Data = std::vector<uint8_t>;
using Sges = std::vector<ibv_sge>;

inline constexpr int all_access =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr uint32_t qkey = 0x11111111;

inline void require(bool condition, const std::string& what) {
    if (!condition) throw std::runtime_error{what};
}

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

template <class T>
Owned<T> own(T* object, int (*destroy)(T*)) {
    require(object != nullptr, std::string{"a verb failed: "} + std::strerror(errno));
    return {object, destroy};
}

inline Data pattern(size_t size, uint32_t seed) {
    Data data(size);
    uint32_t state = seed * 2654435761U + 1;
    for (uint8_t& byte : data) byte = static_cast<uint8_t>((state = state * 1664525 + 1013904223) >> 24);
    return data;
}

inline Owned<ibv_context> open_first_device() {
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list{ibv_get_device_list(nullptr), ibv_free_device_list};
    require(list && *list != nullptr, "there is no RDMA device");
    return own(ibv_open_device(*list), ibv_close_device);
}

inline ibv_sge sge(const ibv_mr& mr, size_t offset, size_t length) {
    return {reinterpret_cast<uintptr_t>(mr.addr) + offset, static_cast<uint32_t>(length), mr.lkey};
}

inline ibv_ah_attr address(const ibv_gid& gid, int gid_index) {
    ibv_ah_attr attributes{};
    attributes.grh.dgid = gid;
    attributes.grh.sgid_index = static_cast<uint8_t>(gid_index);
    attributes.grh.hop_limit = 64;
    attributes.is_global = 1;
    attributes.port_num = 1;
    return attributes;
}

inline ibv_qp_attr usual_settings(const ibv_ah_attr& peer, uint32_t peer_qpn, ibv_mtu mtu, uint8_t timeout) {
    ibv_qp_attr attributes{};
    attributes.path_mtu = mtu;
    attributes.qkey = qkey;
    attributes.rq_psn = attributes.sq_psn = 0xffff00;
    attributes.dest_qp_num = peer_qpn;
    attributes.qp_access_flags = all_access;
    attributes.ah_attr = peer;
    attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 16;
    attributes.min_rnr_timer = attributes.port_num = 1;
    attributes.timeout = timeout;
    attributes.retry_cnt = attributes.rnr_retry = 7;
    return attributes;
}

// Takes a QP of any type from RESET to RTS.
inline void bring_up(ibv_qp* qp, ibv_qp_attr attributes) {
    const auto step = [&](ibv_qp_state state, int always, int connected, int reliable) {
        attributes.qp_state = state;
        const int mask = IBV_QP_STATE | always | (qp->qp_type != IBV_QPT_UD ? connected : 0) |
                         (qp->qp_type == IBV_QPT_RC ? reliable : 0);
        require(ibv_modify_qp(qp, &attributes, mask) == 0, "ibv_modify_qp failed");
    };
    step(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | (qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : 0),
         IBV_QP_ACCESS_FLAGS, 0);
    step(IBV_QPS_RTR, 0, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    step(IBV_QPS_RTS, IBV_QP_SQ_PSN, 0, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

inline void bring_up(ibv_qp* qp, const ibv_ah_attr& peer, uint32_t peer_qpn, ibv_mtu mtu = IBV_MTU_1024,
                     uint8_t timeout = 18) {
    bring_up(qp, usual_settings(peer, peer_qpn, mtu, timeout));
}

inline ibv_send_wr request(ibv_wr_opcode opcode, uint64_t remote_address = 0, uint32_t rkey = 0) {
    ibv_send_wr wr{};
    wr.opcode = opcode;
    wr.send_flags = IBV_SEND_SIGNALED;
    wr.wr.rdma = {remote_address, rkey};
    return wr;
}

inline void post(ibv_qp* qp, ibv_send_wr wr, Sges sges) {
    wr.sg_list = sges.data();
    wr.num_sge = static_cast<int>(sges.size());
    ibv_send_wr* bad = nullptr;
    require(ibv_post_send(qp, &wr, &bad) == 0, "ibv_post_send failed");
}

// Debian 12's verbs.h lacks FLUSH, so these are rdma-core's numbers for it.
namespace flush {
inline constexpr int access_global = 1 << 8;
inline constexpr int access_persistent = 1 << 9;
inline constexpr uint64_t send_op = 1 << 11;
inline constexpr int completion = 8;
inline constexpr uint8_t global = 1;
inline constexpr uint8_t persistent = 2;
inline constexpr uint8_t range = 0;
inline constexpr uint8_t whole_mr = 1;
}  // namespace flush

// As ibv_wr_flush(), whose call follows ibv_wr_atomic_write()'s in the structure.
inline void wr_flush(ibv_qp_ex* qp, uint32_t rkey, uint64_t remote_address, size_t length, uint8_t type,
                     uint8_t level) {
    decltype(&wr_flush) call = nullptr;
    std::memcpy(&call, reinterpret_cast<const char*>(qp) + offsetof(ibv_qp_ex, wr_atomic_write) + sizeof call,
                sizeof call);
    call(qp, rkey, remote_address, length, type, level);
}

// Posts the requests that `build` makes with the ibv_wr_*() calls, and gives an errno or 0.
template <class Build>
int post_batch(ibv_qp* qp, uint64_t wr_id, Build build) {
    ibv_qp_ex* const extended = ibv_qp_to_qp_ex(qp);
    require(extended != nullptr, "the QP was made without send_ops_flags");
    ibv_wr_start(extended);
    extended->wr_id = wr_id;
    extended->wr_flags = IBV_SEND_SIGNALED;
    build(extended);
    return ibv_wr_complete(extended);
}

inline void expect(ibv_qp* qp, Sges sges, uint64_t wr_id = 0) {
    ibv_recv_wr wr{wr_id, nullptr, sges.data(), static_cast<int>(sges.size())};
    ibv_recv_wr* bad = nullptr;
    require(ibv_post_recv(qp, &wr, &bad) == 0, "ibv_post_recv failed");
}

inline ibv_wc await(ibv_cq* cq) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{30};
    ibv_wc completion{};
    for (int looks = 0; ibv_poll_cq(cq, 1, &completion) != 1; ++looks) {
        require(std::chrono::steady_clock::now() < deadline, "no completion came");
        looks < 20 ? sched_yield() : usleep(200);
    }
    return completion;
}

inline bool readable(int fd, int milliseconds = 0) {
    pollfd state{fd, POLLIN, 0};
    return poll(&state, 1, milliseconds) == 1;
}

inline uint64_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

inline Data bytes(const uint8_t* start, size_t length) { return {start, start + length}; }

}  // namespace verbs
