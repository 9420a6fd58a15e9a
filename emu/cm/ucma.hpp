// The commands that librdmacm writes to /dev/infiniband/rdma_cm, which Linux's ucma module would execute. For the
// control thread.
#pragma once

#include "emu/cm/id_table.hpp"

namespace pvroce::cm {

class Ucma {
public:
    using Reply = std::vector<u8>;

    Ucma(EventLoop& loop, const Router& router, IdTable& ids, PortSpace& ports, Protocol& protocol)
        : router_{router}, ids_{ids}, ports_{ports}, protocol_{protocol}, resolve_timer_{loop, [this] {
                                                                                             retry_resolving();
                                                                                         }} {}

    // `code` is an RDMA_USER_CM_CMD_*, and `command` the structure that goes with it.
    Result<Reply> execute(CmChannel& channel, u32 code, ConstBytes command);

private:
    Result<Reply> create_id(CmChannel& channel, const rdma_ucm_create_id& command);
    Result<Reply> leave_group(CmChannel& channel, u32 membership);

    // Finds the id that the command names, and executes the command on it.
    template <class Command>
    Result<Reply> dispatch(CmChannel& channel, ConstBytes command);
    Result<rdma_ucm_destroy_id_resp> execute_on(CmId& id, const rdma_ucm_destroy_id& command);
    static Result<> execute_on(CmId& id, const rdma_ucm_set_option& command);
    Result<> execute_on(CmId& id, const rdma_ucm_bind_ip& command);
    Result<> execute_on(CmId& id, const rdma_ucm_listen& command);
    Result<> execute_on(CmId& id, const rdma_ucm_resolve_ip& command);
    static Result<> execute_on(CmId& id, const rdma_ucm_resolve_route& command);
    Result<rdma_ucm_query_route_resp> execute_on(CmId& id, const rdma_ucm_query& command) const;
    static Result<ib_uverbs_qp_attr> execute_on(CmId& id, const rdma_ucm_init_qp_attr& command);
    Result<> execute_on(CmId& id, const rdma_ucm_connect& command);
    Result<> execute_on(CmId& id, const rdma_ucm_accept& command);
    Result<> execute_on(CmId& id, const rdma_ucm_reject& command);
    Result<> execute_on(CmId& id, const rdma_ucm_disconnect& command);
    Result<> execute_on(CmId& id, const rdma_ucm_notify& command);
    Result<rdma_ucm_create_id_resp> execute_on(CmId& id, const rdma_ucm_join_ip_mcast& command);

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
};

}  // namespace pvroce::cm
