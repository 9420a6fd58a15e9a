// Decodes the kernel's rdma_cm commands, and answers those that involve no peer.
#include "emu/cm/connection_manager.hpp"

namespace pvroce::cm {
namespace {

// An older library sends a shorter command, whose missing fields count as zero.
template <class Command>
Command decode(ConstBytes bytes) {
    Command command{};
    std::copy_n(bytes.begin(), std::min(bytes.size(), sizeof command), writable_bytes_of(command).begin());
    return command;
}

template <class... Body>
ConnectionManager::Reply encode(const Body&... body) {
    ConnectionManager::Reply reply;
    (reply.assign(bytes_of(body).begin(), bytes_of(body).end()), ...);
    return reply;
}

}  // namespace

template <class Command>
Result<ConnectionManager::Reply> ConnectionManager::dispatch(CmChannel& channel, ConstBytes command) {
    const auto decoded = decode<Command>(command);
    PVROCE_LET(id, own_id(channel, decoded.id));
    return run(*id, decoded).map([](const auto&... reply) { return encode(reply...); });
}

Result<ConnectionManager::Reply> ConnectionManager::execute(CmChannel& channel, u32 code, ConstBytes command) {
    // Each command can add an event, so a program that fetches none is stopped here.
    if (channel.pending() >= 2 * most_ids_in_a_channel && code != RDMA_USER_CM_CMD_DESTROY_ID) {
        return fail(Cause::limit_reached, "too many rdma_cm events are unread");
    }
    switch (code) {
    case RDMA_USER_CM_CMD_CREATE_ID: return create_id(channel, decode<rdma_ucm_create_id>(command));
    case RDMA_USER_CM_CMD_DESTROY_ID: return dispatch<rdma_ucm_destroy_id>(channel, command);
    case RDMA_USER_CM_CMD_BIND_IP: return dispatch<rdma_ucm_bind_ip>(channel, command);
    case RDMA_USER_CM_CMD_RESOLVE_IP: return dispatch<rdma_ucm_resolve_ip>(channel, command);
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: return dispatch<rdma_ucm_resolve_route>(channel, command);
    case RDMA_USER_CM_CMD_QUERY_ROUTE: return dispatch<rdma_ucm_query>(channel, command);
    case RDMA_USER_CM_CMD_CONNECT: return dispatch<rdma_ucm_connect>(channel, command);
    case RDMA_USER_CM_CMD_LISTEN: return dispatch<rdma_ucm_listen>(channel, command);
    case RDMA_USER_CM_CMD_ACCEPT: return dispatch<rdma_ucm_accept>(channel, command);
    case RDMA_USER_CM_CMD_REJECT: return dispatch<rdma_ucm_reject>(channel, command);
    case RDMA_USER_CM_CMD_DISCONNECT: return dispatch<rdma_ucm_disconnect>(channel, command);
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: return dispatch<rdma_ucm_init_qp_attr>(channel, command);
    case RDMA_USER_CM_CMD_SET_OPTION: return dispatch<rdma_ucm_set_option>(channel, command);
    case RDMA_USER_CM_CMD_NOTIFY: return dispatch<rdma_ucm_notify>(channel, command);
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST: return dispatch<rdma_ucm_join_ip_mcast>(channel, command);
    case RDMA_USER_CM_CMD_LEAVE_MCAST: return leave_group(channel, decode<rdma_ucm_destroy_id>(command).id);
    // Every librdmacm probes for AF_IB with this, and keeps to the IP commands when it fails. That is no error to
    // count.
    case RDMA_USER_CM_CMD_BIND: return Failure{Error{Cause::none, EOPNOTSUPP, {}}};
    default: return fail(Cause::unsupported, "rdma_cm command {} is not supported", code);
    }
}

Result<ConnectionManager::Reply> ConnectionManager::create_id(CmChannel& channel, const rdma_ucm_create_id& command) {
    if (command.ps == RDMA_PS_IB) return Failure{Error{Cause::none, EOPNOTSUPP, {}}};
    if (command.ps != RDMA_PS_TCP && command.ps != RDMA_PS_UDP && command.ps != RDMA_PS_IPOIB) {
        return fail(Cause::bad_argument, "there is no rdma_cm port space {:#x}", command.ps);
    }
    if (channel.ids.size() >= most_ids_in_a_channel) {
        return fail(Cause::limit_reached, "a channel has at most {} rdma_cm ids", most_ids_in_a_channel);
    }
    CmId& id = add_id(channel, command.ps);
    id.uid = command.uid;
    return encode(rdma_ucm_create_id_resp{id.handle});
}

Result<ConnectionManager::Reply> ConnectionManager::leave_group(CmChannel& channel, u32 membership) {
    const auto found = members_.find(membership);
    if (found == members_.end() || found->second->channel != &channel)
        return fail(Cause::bad_handle, "no id on this channel is in that multicast group");
    CmId& id = *members_.extract(found).mapped();
    channel.withdraw(id.handle, membership);
    return encode(rdma_ucm_destroy_id_resp{id.memberships.extract(membership).mapped().events_reported});
}

Result<rdma_ucm_destroy_id_resp> ConnectionManager::run(CmId& id, const rdma_ucm_destroy_id& /*command*/) {
    const u32 reported = id.events_reported;
    destroy(id);
    return rdma_ucm_destroy_id_resp{reported};
}

Result<rdma_ucm_query_route_resp> ConnectionManager::run(CmId& id, const rdma_ucm_query& /*command*/) const {
    rdma_ucm_query_route_resp route{};
    route.ibdev_index = ~0U;
    if (id.state == CmState::idle) return route;
    route.src_addr = id.local.to_sockaddr();
    if (id.local.is_wildcard()) return route;

    route.node_guid = router_.device().mac.guid();
    route.port_num = 1;
    ib_user_path_rec& record = route.ib_route[0];
    store(record.sgid, id.local.gid);
    record.pkey = abi::default_pkey;
    if (!id.has_path()) return route;

    constexpr u8 exactly = 2;
    constexpr u8 rate_100_gbit = 16;
    route.dst_addr = id.remote.to_sockaddr();
    route.num_paths = id.state >= CmState::route_resolved ? 1 : 0;
    store(record.dgid, id.path.dest);
    record.flow_label = swap_bytes(id.terms.flow_label);
    record.reversible = record.numb_path = 1;
    record.mtu = abi::mtu_code(id.path.mtu);
    record.hop_limit = address_of(id.path, id.terms).grh.hop_limit;
    record.traffic_class = id.terms.traffic_class;
    record.rate = rate_100_gbit;
    record.packet_life_time = id.terms.packet_life_time;
    record.mtu_selector = record.rate_selector = record.packet_life_time_selector = exactly;
    return route;
}

Result<ib_uverbs_qp_attr> ConnectionManager::run(CmId& id, const rdma_ucm_init_qp_attr& command) {
    namespace bit = abi::qp_mask;
    namespace access = abi::access;
    const CmTerms& terms = id.terms;
    const bool has_peer = id.state > CmState::req_sent;
    const auto state = abi::QpState{command.qp_state};
    ib_uverbs_qp_attr attributes{};
    attributes.qp_state = command.qp_state;
    attributes.port_num = 1;
    u32& mask = attributes.qp_attr_mask = bit::state;
    if (state == abi::QpState::init) {
        mask |= bit::pkey_index | bit::port | (id.is_datagram ? bit::qkey : bit::access);
        attributes.qkey = terms.qkey;
        attributes.qp_access_flags = !has_peer                        ? 0
                                     : terms.responder_resources != 0 ? access::remote
                                                                      : access::remote_write;
    } else if (id.is_datagram && (state == abi::QpState::rtr || state == abi::QpState::rts)) {
        mask |= state == abi::QpState::rts ? bit::sq_psn : 0;
    } else if (has_peer && state == abi::QpState::rtr) {
        mask |=
            bit::address | bit::path_mtu | bit::dest_qpn | bit::rq_psn | bit::max_dest_rd_atomic | bit::min_rnr_timer;
        attributes.ah_attr = address_of(id.path, terms);
        attributes.path_mtu = abi::mtu_code(id.path.mtu);
        attributes.dest_qp_num = terms.remote_qpn;
        attributes.rq_psn = terms.rq_psn;
        attributes.max_dest_rd_atomic = terms.responder_resources;
    } else if (has_peer && state == abi::QpState::rts) {
        mask |= bit::sq_psn | bit::timeout | bit::retry_count | bit::rnr_retry | bit::max_rd_atomic;
        attributes.sq_psn = terms.sq_psn;
        attributes.timeout = id.own_ack_timeout.value_or(terms.ack_timeout);
        attributes.retry_cnt = terms.retry_count;
        attributes.rnr_retry = terms.rnr_retry;
        attributes.max_rd_atomic = terms.initiator_depth;
    } else {
        return fail(Cause::bad_argument, "this rdma_cm id has no attributes for QP state {} yet", command.qp_state);
    }
    return attributes;
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_set_option& command) {
    if (command.level != RDMA_OPTION_ID || command.optname > RDMA_OPTION_ID_ACK_TIMEOUT) {
        return fail(Cause::unsupported, "rdma_cm option {} of level {} is not supported", command.optname,
                    command.level);
    }
    const bool is_flag = command.optname == RDMA_OPTION_ID_REUSEADDR || command.optname == RDMA_OPTION_ID_AFONLY;
    if (command.optlen != (is_flag ? sizeof(int) : 1) ||
        (command.optname == RDMA_OPTION_ID_ACK_TIMEOUT && command.optval > 31)) {
        return fail(Cause::bad_argument, "rdma_cm option {} has a wrong value or size", command.optname);
    }
    if (command.optname == RDMA_OPTION_ID_ACK_TIMEOUT && id.is_datagram)
        return fail(Cause::bad_argument, "a datagram id has no ACK timeout");
    switch (command.optname) {
    case RDMA_OPTION_ID_TOS: id.terms.traffic_class = static_cast<u8>(command.optval); break;
    case RDMA_OPTION_ID_REUSEADDR: id.reuses_address = command.optval != 0; break;
    case RDMA_OPTION_ID_AFONLY: id.ipv6_only = command.optval != 0; break;
    default: id.own_ack_timeout = static_cast<u8>(command.optval);
    }
    return {};
}

}  // namespace pvroce::cm
