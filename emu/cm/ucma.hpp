// The commands that librdmacm writes to /dev/infiniband/rdma_cm, which Linux's ucma module would execute. For the
// control thread.
#pragma once

#include "emu/cm/id_table.hpp"

namespace pvroce::cm {

// The function of librdmacm that sends an RDMA_USER_CM_CMD_*.
std::string_view call_of(u32 code);

// RDMA_USER_CM_CMD_WRITE_CM_EVENT, which is newer than the headers that we build with. The parameters' first word is
// all that librdmacm uses of them.
struct WriteEvent {
    static constexpr u32 code = 24;
    u32 id;
    u32 reserved;
    u32 event;
    u32 status;
    u64 argument;
};

class Ucma {
public:
    using Reply = std::vector<u8>;

    Ucma(EventLoop& loop, const Router& router, IdTable& ids, PortSpace& ports, Protocol& protocol)
        : router_{router}, ids_{ids}, ports_{ports}, protocol_{protocol}, resolve_timer_{loop, [this] {
                                                                                             retry_resolving();
                                                                                         }} {}

    // `code` is an RDMA_USER_CM_CMD_*, and `command` the structure that goes with it.
    Result<Reply> execute(CmChannel& channel, u32 code, ConstBytes command);
    // Whether the process has connected that QP by rdma_cm. It is remembered beyond the id, as a QP's errors outlive
    // it.
    [[nodiscard]] bool has_connected(pid_t pid, Qpn qpn) const { return connected_qps_.contains({pid, qpn}); }
    // Goes on with what the ids of an earlier daemon were doing.
    void follow_restored_ids();

private:
    Result<Reply> create_id(CmChannel& channel, const rdma_ucm_create_id& command);
    Result<Reply> leave_group(CmChannel& channel, const rdma_ucm_destroy_id& command);

    // Finds the id that the command names, and executes the command on it.
    template <class Command>
    Result<Reply> dispatch(CmChannel& channel, ConstBytes command);
    Result<rdma_ucm_destroy_id_resp> execute_on(CmId& id, const rdma_ucm_destroy_id& command);
    static Result<> execute_on(CmId& id, const rdma_ucm_set_option& command);
    Result<> execute_on(CmId& id, const rdma_ucm_bind_ip& command);
    Result<> execute_on(CmId& id, const rdma_ucm_listen& command);
    Result<> execute_on(CmId& id, const rdma_ucm_resolve_ip& command);
    Result<> execute_on(CmId& id, const rdma_ucm_resolve_route& command) const;
    Result<rdma_ucm_query_route_resp> execute_on(CmId& id, const rdma_ucm_query& command) const;
    static Result<ib_uverbs_qp_attr> execute_on(CmId& id, const rdma_ucm_init_qp_attr& command);
    Result<> execute_on(CmId& id, const rdma_ucm_connect& command);
    Result<> execute_on(CmId& id, const rdma_ucm_accept& command);
    Result<> execute_on(CmId& id, const rdma_ucm_reject& command);
    Result<> execute_on(CmId& id, const rdma_ucm_disconnect& command);
    Result<> execute_on(CmId& id, const rdma_ucm_notify& command);
    Result<rdma_ucm_create_id_resp> execute_on(CmId& id, const rdma_ucm_join_ip_mcast& command);
    static Result<> execute_on(CmId& id, const WriteEvent& command);

    void remember_qp(const CmId& id);
    Result<> bind(CmId& id, const SocketAddress& address);
    void resolve(CmId& id);
    void retry_resolving();

    const Router& router_;
    IdTable& ids_;
    PortSpace& ports_;
    Protocol& protocol_;
    // The handles of the ids that wait for a neighbour's MAC. Some may have been destroyed since.
    std::set<u32> resolving_;
    EventLoop::Timer resolve_timer_;
    std::set<std::pair<pid_t, Qpn>> connected_qps_;
};

}  // namespace pvroce::cm
