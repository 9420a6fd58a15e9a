#include "emu/cm/ucma.hpp"

#include <infiniband/verbs.h>

#include "emu/abi/host/protocol.hpp"
#include "emu/cm/attributes.hpp"

namespace pvroce::cm {
namespace {

// As in Linux.
constexpr u32 longest_backlog = 1024;

// An older library sends a shorter command, whose missing fields count as zero.
template <class Command>
Command decode(ConstBytes bytes) {
    Command command{};
    std::copy_n(bytes.begin(), std::min(bytes.size(), sizeof command), writable_bytes_of(command).begin());
    return command;
}

// Takes one structure, or none for a command that has no response.
template <class... Body>
Ucma::Reply encode(const Body&... body) {
    Ucma::Reply reply;
    (reply.assign(bytes_of(body).begin(), bytes_of(body).end()), ...);
    return reply;
}

// librdmacm tries AF_IB to learn whether the kernel has it, and keeps to IP if not. So this is not counted or logged.
Failure no_af_ib() { return Failure{Error{Cause::none, EOPNOTSUPP, {}}}; }

Result<SocketAddress> ip_address(const sockaddr_in6& address) {
    if (const auto parsed = SocketAddress::from(reinterpret_cast<const sockaddr*>(&address))) return *parsed;
    return Failure{Error{Cause::bad_argument, EAFNOSUPPORT, "rdma_cm takes only IPv4 and IPv6 addresses"}};
}

SocketAddress wildcard(bool is_ipv4) { return {is_ipv4 ? Gid::from_ipv4(std::array<u8, 4>{}.data()) : Gid{}}; }

// The offer's private data points into the parameters.
Offer offer_of(const rdma_ucm_conn_param& parameters) {
    constexpr u8 most_retries = 7;
    return {.qpn = parameters.qp_num & mask_24_bits,
            .responder_resources = parameters.responder_resources,
            .initiator_depth = parameters.initiator_depth,
            .retry_count = std::min(parameters.retry_count, most_retries),
            .rnr_retry = std::min(parameters.rnr_retry_count, most_retries),
            .flow_control = parameters.flow_control != 0,
            .srq = parameters.srq != 0,
            .private_data = {parameters.private_data, parameters.private_data_len}};
}

Result<> spare_a_fetch(const CmId& id, const rdma_ucm_destroy_id& command) {
    if (command.reserved == abi::host::CmCommand::spares_a_fetch && id.channel->may_be_fetching(id.handle))
        return Failure{Error{Cause::none, EBUSY, {}}};
    return {};
}

}  // namespace

std::string_view call_of(u32 code) {
    switch (code) {
    case RDMA_USER_CM_CMD_CREATE_ID: return "rdma_create_id";
    case RDMA_USER_CM_CMD_DESTROY_ID: return "rdma_destroy_id";
    case RDMA_USER_CM_CMD_SET_OPTION: return "rdma_set_option";
    case RDMA_USER_CM_CMD_BIND_IP: return "rdma_bind_addr";
    case RDMA_USER_CM_CMD_LISTEN: return "rdma_listen";
    case RDMA_USER_CM_CMD_RESOLVE_IP: return "rdma_resolve_addr";
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: return "rdma_resolve_route";
    case RDMA_USER_CM_CMD_CONNECT: return "rdma_connect";
    case RDMA_USER_CM_CMD_ACCEPT: return "rdma_accept";
    case RDMA_USER_CM_CMD_REJECT: return "rdma_reject";
    case RDMA_USER_CM_CMD_DISCONNECT: return "rdma_disconnect";
    case RDMA_USER_CM_CMD_NOTIFY: return "rdma_notify";
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST: return "rdma_join_multicast";
    case RDMA_USER_CM_CMD_LEAVE_MCAST: return "rdma_leave_multicast";
    case WriteEvent::code: return "rdma_write_cm_event";
    // The rest are steps of several functions.
    default: return "rdma_cm";
    }
}

template <class Command>
Result<Ucma::Reply> Ucma::dispatch(CmChannel& channel, ConstBytes command) {
    const auto decoded = decode<Command>(command);
    PVROCE_LET(id, ids_.find_on(channel, decoded.id));
    return execute_on(*id, decoded).map([](const auto&... reply) { return encode(reply...); });
}

Result<Ucma::Reply> Ucma::execute(CmChannel& channel, u32 code, ConstBytes command) {
    // Each command can add an event, so a program that fetches none is stopped here.
    if (channel.pending() >= 2 * IdTable::most_ids_in_a_channel && code != RDMA_USER_CM_CMD_DESTROY_ID)
        return fail(Cause::limit_reached, "too many rdma_cm events are unread");
    switch (code) {
    case RDMA_USER_CM_CMD_CREATE_ID: return create_id(channel, decode<rdma_ucm_create_id>(command));
    case RDMA_USER_CM_CMD_DESTROY_ID: return dispatch<rdma_ucm_destroy_id>(channel, command);
    case RDMA_USER_CM_CMD_SET_OPTION: return dispatch<rdma_ucm_set_option>(channel, command);
    case RDMA_USER_CM_CMD_BIND: return no_af_ib();
    case RDMA_USER_CM_CMD_BIND_IP: return dispatch<rdma_ucm_bind_ip>(channel, command);
    case RDMA_USER_CM_CMD_LISTEN: return dispatch<rdma_ucm_listen>(channel, command);
    case RDMA_USER_CM_CMD_RESOLVE_IP: return dispatch<rdma_ucm_resolve_ip>(channel, command);
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: return dispatch<rdma_ucm_resolve_route>(channel, command);
    case RDMA_USER_CM_CMD_QUERY_ROUTE: return dispatch<rdma_ucm_query>(channel, command);
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: return dispatch<rdma_ucm_init_qp_attr>(channel, command);
    case RDMA_USER_CM_CMD_CONNECT: return dispatch<rdma_ucm_connect>(channel, command);
    case RDMA_USER_CM_CMD_ACCEPT: return dispatch<rdma_ucm_accept>(channel, command);
    case RDMA_USER_CM_CMD_REJECT: return dispatch<rdma_ucm_reject>(channel, command);
    case RDMA_USER_CM_CMD_DISCONNECT: return dispatch<rdma_ucm_disconnect>(channel, command);
    case RDMA_USER_CM_CMD_NOTIFY: return dispatch<rdma_ucm_notify>(channel, command);
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST: return dispatch<rdma_ucm_join_ip_mcast>(channel, command);
    case RDMA_USER_CM_CMD_LEAVE_MCAST: return leave_group(channel, decode<rdma_ucm_destroy_id>(command));
    case WriteEvent::code: return dispatch<WriteEvent>(channel, command);
    default: return fail(Cause::unsupported, "rdma_cm command {} is not supported", code);
    }
}

Result<Ucma::Reply> Ucma::create_id(CmChannel& channel, const rdma_ucm_create_id& command) {
    if (command.ps == RDMA_PS_IB) return no_af_ib();
    if (command.ps != RDMA_PS_TCP && command.ps != RDMA_PS_UDP && command.ps != RDMA_PS_IPOIB)
        return fail(Cause::bad_argument, "there is no rdma_cm port space {:#x}", command.ps);
    PVROCE_LET(id, ids_.create(channel, command.ps));
    id->uid = command.uid;
    return encode(rdma_ucm_create_id_resp{id->handle});
}

Result<rdma_ucm_destroy_id_resp> Ucma::execute_on(CmId& id, const rdma_ucm_destroy_id& command) {
    PVROCE_TRY(spare_a_fetch(id, command));
    const u32 reported = id.events_reported;
    ids_.destroy(id);
    return rdma_ucm_destroy_id_resp{reported};
}

// The preloaded library has replaced `optval`, which is a pointer in the kernel's ABI, with the value itself.
Result<> Ucma::execute_on(CmId& id, const rdma_ucm_set_option& command) {
    if (command.level != RDMA_OPTION_ID || command.optname > RDMA_OPTION_ID_ACK_TIMEOUT) {
        // Linux knows the option that sets an InfiniBand path, and gives ENOSYS for those that it does not know.
        const bool is_known = command.level == RDMA_OPTION_IB && command.optname == RDMA_OPTION_IB_PATH;
        return Failure{
            Error{Cause::unsupported, is_known ? EOPNOTSUPP : ENOSYS,
                  fmt::format("rdma_cm option {} of level {} is not supported", command.optname, command.level)}};
    }
    const bool is_flag = command.optname == RDMA_OPTION_ID_REUSEADDR || command.optname == RDMA_OPTION_ID_AFONLY;
    if (command.optlen != (is_flag ? sizeof(int) : 1) ||
        (command.optname == RDMA_OPTION_ID_ACK_TIMEOUT && command.optval > 31)) {
        return fail(Cause::bad_argument, "rdma_cm option {} has a wrong value or size", command.optname);
    }
    if (command.optname == RDMA_OPTION_ID_ACK_TIMEOUT && id.connection->is_datagram)
        return fail(Cause::bad_argument, "a datagram id has no ACK timeout");
    switch (command.optname) {
    case RDMA_OPTION_ID_TOS:
        // As in Linux, it comes too late once the route is known.
        if (id.state < IdState::route_resolved) id.connection->path.traffic_class = static_cast<u8>(command.optval);
        break;
    case RDMA_OPTION_ID_REUSEADDR: id.local.reuses_address = command.optval != 0; break;
    case RDMA_OPTION_ID_AFONLY: id.local.ipv6_only = command.optval != 0; break;
    default: id.own_ack_timeout = static_cast<u8>(command.optval);
    }
    return {};
}

Result<> Ucma::bind(CmId& id, const SocketAddress& address) {
    if (id.state != IdState::idle) return fail(Cause::bad_argument, "the rdma_cm id is already bound");
    PVROCE_TRY(ports_.bind(id.handle, id.local, address));
    id.state = IdState::bound;
    return {};
}

Result<> Ucma::execute_on(CmId& id, const rdma_ucm_bind_ip& command) {
    PVROCE_LET(address, ip_address(command.addr));
    return bind(id, address);
}

Result<> Ucma::execute_on(CmId& id, const rdma_ucm_listen& command) {
    if (id.state == IdState::idle) PVROCE_TRY(bind(id, wildcard(true)));
    if (id.state != IdState::bound) return fail(Cause::bad_argument, "this rdma_cm id cannot listen any more");
    PVROCE_TRY(ports_.listen(id.local, id.channel->runs));
    id.backlog = command.backlog != 0 ? std::min(command.backlog, longest_backlog) : longest_backlog;
    id.state = IdState::listening;
    return {};
}

Result<> Ucma::execute_on(CmId& id, const rdma_ucm_resolve_ip& command) {
    PVROCE_LET(dest, ip_address(command.dst_addr));
    const bool is_ipv4 = dest.gid.is_ipv4();
    if (id.state == IdState::idle) PVROCE_TRY(bind(id, ip_address(command.src_addr).value_or(wildcard(is_ipv4))));
    if (id.state != IdState::bound || id.local.address.gid.is_ipv4() != is_ipv4)
        return fail(Cause::bad_argument, "this rdma_cm id cannot resolve {}", dest.gid.text());
    // A wildcard means this host.
    if (dest.is_wildcard()) {
        const Gid own = id.local.address.is_wildcard() ? router_.own_address(is_ipv4) : id.local.address.gid;
        if (!own.is_empty()) dest.gid = own;
    }
    id.remote = dest;
    id.state = IdState::resolving;
    id.resolve_deadline = Clock::now() + std::chrono::milliseconds{command.timeout_ms};
    resolve(id);
    return {};
}

void Ucma::resolve(CmId& id) {
    const SocketAddress& dest = id.remote;
    const Gid& source = id.local.address.gid;
    // As in Linux, a loopback address means this host even if it is on no device.
    const bool means_own = dest.gid.is_loopback() && router_.owner_of(dest.gid) == nullptr;
    const Gid target = means_own ? router_.own_address(dest.gid.is_ipv4()) : dest.gid;
    rm::UdpAccess* const udp = id.channel->udp.get();
    const Result<Path> path = router_.owner_of(source) != nullptr ? router_.path(source, target, udp)
                                                                  : router_.route(target, dest.scope, udp);
    const bool is_pending = !path && path.error().cause == Cause::neighbour_pending;
    if (is_pending && Clock::now() < id.resolve_deadline) {
        resolving_.insert(id.handle);
        if (!resolve_timer_.running()) resolve_timer_.start(Router::retry_interval);
        return;
    }
    id.state = path ? IdState::address_resolved : IdState::bound;
    if (!path) id.channel->explain("rdma_resolve_addr: " + path.error().message);
    if (!path) return IdTable::post(id, CmEventType::address_error, is_pending ? -ETIMEDOUT : -path.error().code);
    const u8 tos = id.connection->path.traffic_class;
    id.connection->path = *path;
    id.connection->path.traffic_class = tos;
    id.local.address.gid = path->source;
    IdTable::post(id, CmEventType::address_resolved);
}

void Ucma::follow_restored_ids() {
    for (const auto& [handle, id] : ids_.all()) {
        if (id.state == IdState::has_peer) remember_qp(id);
        if (id.state == IdState::resolving) resolving_.insert(handle);
    }
    resolve_timer_.start(Router::retry_interval);
}

void Ucma::retry_resolving() {
    for (const u32 handle : std::exchange(resolving_, {})) {
        if (CmId* const id = ids_.find(handle); id != nullptr && id->state == IdState::resolving) resolve(*id);
    }
}

// RoCE has no subnet administrator to ask for a path record, so the route is known as soon as the address is.
Result<> Ucma::execute_on(CmId& id, const rdma_ucm_resolve_route& /*command*/) const {
    if (id.state != IdState::address_resolved)
        return fail(Cause::bad_argument, "rdma_resolve_route needs a resolved address");
    id.state = IdState::route_resolved;
    router_.classify(id.connection->path);
    if (id.own_ack_timeout) id.connection->qp.packet_life_time = life_time_within(*id.own_ack_timeout);
    IdTable::post(id, CmEventType::route_resolved);
    return {};
}

Result<rdma_ucm_query_route_resp> Ucma::execute_on(CmId& id, const rdma_ucm_query& /*command*/) const {
    const rm::Device* const device = router_.owner_of(id.local.address.gid);
    return describe_route(id, device != nullptr ? device->mac.guid() : id.connection->path.guid);
}

Result<ib_uverbs_qp_attr> Ucma::execute_on(CmId& id, const rdma_ucm_init_qp_attr& command) {
    return qp_attributes(id, command.qp_state);
}

Result<> Ucma::execute_on(CmId& id, const rdma_ucm_connect& command) {
    if (id.state != IdState::route_resolved || command.conn_param.valid == 0) return wrong_state("rdma_connect");
    PVROCE_TRY(protocol_.connect(*id.connection, service_id(id.local.port_space, id.remote.port),
                                 {id.local.address.gid, id.remote.gid, id.local.address.port},
                                 offer_of(command.conn_param)));
    id.state = IdState::has_peer;
    remember_qp(id);
    return {};
}

Result<> Ucma::execute_on(CmId& id, const rdma_ucm_accept& command) {
    // On the active side, librdmacm sends this command once its QP is ready for the RTU.
    if (id.connection->state == ConnectionState::rep_received) {
        protocol_.confirm(*id.connection);
        return {};
    }
    if (command.conn_param.valid == 0) return wrong_state("rdma_accept");
    PVROCE_TRY(protocol_.accept(*id.connection, offer_of(command.conn_param)));
    id.uid = command.uid;
    remember_qp(id);
    return {};
}

// Forgetting a QP only changes the words in which its errors are explained.
void Ucma::remember_qp(const CmId& id) {
    constexpr std::size_t most_remembered = 65'536;
    if (connected_qps_.size() == most_remembered) connected_qps_.clear();
    connected_qps_.emplace(id.channel->pid, Qpn{id.connection->qp.local_qpn});
}

Result<> Ucma::execute_on(CmId& id, const WriteEvent& command) {
    const CmEventType type{command.event};
    if (type != CmEventType::user && type != CmEventType::internal)
        return fail(Cause::bad_argument, "a program cannot write an event of type {}", command.event);
    rdma_ucm_event_resp body{};
    store(writable_bytes_of(body.param).data(), command.argument);
    IdTable::post(id, type, static_cast<int>(command.status), body);
    return {};
}

Result<> Ucma::execute_on(CmId& id, const rdma_ucm_reject& command) {
    return protocol_.reject(*id.connection,
                            command.reason != 0 ? wire::cm::Reason{command.reason} : wire::cm::Reason::consumer,
                            {command.private_data, command.private_data_len});
}

Result<> Ucma::execute_on(CmId& id, const rdma_ucm_disconnect& /*command*/) {
    return protocol_.disconnect(*id.connection);
}

Result<> Ucma::execute_on(CmId& id, const rdma_ucm_notify& command) {
    if (command.event != IBV_EVENT_COMM_EST) return wrong_state("rdma_notify");
    return protocol_.notify_established(*id.connection);
}

Result<rdma_ucm_create_id_resp> Ucma::execute_on(CmId& id, const rdma_ucm_join_ip_mcast& command) {
    PVROCE_LET(group, ip_address(command.addr));
    const Gid& source = id.local.address.gid;
    if (!id.connection->is_datagram || router_.owner_of(source) == nullptr || !group.gid.is_multicast() ||
        id.memberships.size() == abi::limits::multicast_groups) {
        return fail(Cause::bad_argument, "joining {} needs a multicast address, and a datagram id with an address",
                    group.gid.text());
    }
    PVROCE_LET(path, router_.path(source, group.gid, id.channel->udp.get()));
    path.traffic_class = id.connection->path.traffic_class;
    router_.classify(path);
    return rdma_ucm_create_id_resp{ids_.join_group(id, command.uid, path)};
}

Result<Ucma::Reply> Ucma::leave_group(CmChannel& channel, const rdma_ucm_destroy_id& command) {
    PVROCE_LET(id, ids_.find_member(channel, command.id));
    PVROCE_TRY(spare_a_fetch(*id, command));
    return encode(rdma_ucm_destroy_id_resp{ids_.leave_group(*id, command.id)});
}

}  // namespace pvroce::cm
