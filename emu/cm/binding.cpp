// Addresses, ports, routes and multicast groups.
#include "emu/cm/connection_manager.hpp"

namespace pvroce::cm {
namespace {

// As in Linux.
constexpr u32 first_ephemeral_port = 32'768;
constexpr u32 ephemeral_ports = 28'232;
constexpr u32 longest_backlog = 1024;

Failure refusal(int code, std::string message) { return Failure{Error{Cause::bad_argument, code, std::move(message)}}; }

Result<SocketAddress> ip_address(const sockaddr_in6& address) {
    if (const auto parsed = SocketAddress::from(reinterpret_cast<const sockaddr*>(&address))) return *parsed;
    return refusal(EAFNOSUPPORT, "rdma_cm takes only IPv4 and IPv6 addresses");
}

u64 port_key(u16 port_space, u16 port) { return u64{port_space} << 16 | port; }

bool covers(const SocketAddress& bound, bool ipv6_only, const Gid& address) {
    if (!bound.is_wildcard()) return bound.gid == address;
    return bound.gid.is_ipv4() ? address.is_ipv4() : !(ipv6_only && address.is_ipv4());
}

}  // namespace

ib_uverbs_ah_attr address_of(const Path& path, const CmTerms& terms) {
    ib_uverbs_ah_attr address{};
    store(address.grh.dgid, path.dest);
    address.grh.flow_label = terms.flow_label;
    address.grh.sgid_index = static_cast<u8>(path.source_index);
    address.grh.hop_limit = 64;
    address.grh.traffic_class = terms.traffic_class;
    address.is_global = address.port_num = 1;
    return address;
}

bool ConnectionManager::port_is_free(const CmId& id, const SocketAddress& address, bool exclusive) const {
    const auto [first, last] = ports_.equal_range(port_key(id.port_space, address.port));
    return std::none_of(first, last, [&](const auto& entry) {
        const CmId& other = *entry.second;
        const bool shared =
            !exclusive && id.reuses_address && other.reuses_address && other.state != CmState::listening;
        return &other != &id && !shared &&
               (covers(other.local, other.ipv6_only, address.gid) || covers(address, id.ipv6_only, other.local.gid));
    });
}

Result<> ConnectionManager::bind(CmId& id, const SocketAddress& address) {
    if (id.state != CmState::idle) return fail(Cause::bad_argument, "the rdma_cm id is already bound");
    if (!address.is_wildcard() && !router_.index_of(address.gid)) {
        return refusal(EADDRNOTAVAIL, fmt::format("{} is not one of the device's addresses", address.gid.text()));
    }
    SocketAddress chosen = address;
    const u64 start = random_() >> 1;
    for (u32 attempt = 0; address.port == 0 && attempt < ephemeral_ports; ++attempt) {
        chosen.port = static_cast<u16>(first_ephemeral_port + (start + attempt) % ephemeral_ports);
        if (!ports_.contains(port_key(id.port_space, chosen.port))) break;
    }
    if (!port_is_free(id, chosen, false))
        return refusal(EADDRINUSE, fmt::format("rdma_cm port {} is in use", chosen.port));
    id.local = chosen;
    id.state = CmState::bound;
    id.holds_port = true;
    ports_.emplace(port_key(id.port_space, chosen.port), &id);
    return {};
}

void ConnectionManager::release_port(CmId& id) {
    if (!std::exchange(id.holds_port, false)) return;
    if (id.state == CmState::listening) owners_.remove(MadOwners::listener(port_key(id.port_space, id.local.port)));
    const auto [first, last] = ports_.equal_range(port_key(id.port_space, id.local.port));
    ports_.erase(std::find_if(first, last, [&id](const auto& entry) { return entry.second == &id; }));
}

CmId* ConnectionManager::find_listener(u64 service, const Gid& address) const {
    const auto [first, last] = ports_.equal_range(service);
    const auto found = std::find_if(first, last, [&address](const auto& entry) {
        return entry.second->state == CmState::listening &&
               covers(entry.second->local, entry.second->ipv6_only, address);
    });
    return found != last ? found->second : nullptr;
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_bind_ip& command) {
    PVROCE_LET(address, ip_address(command.addr));
    return bind(id, address);
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_listen& command) {
    if (id.state == CmState::idle) PVROCE_TRY(bind(id, {Gid::from_ipv4(std::array<u8, 4>{}.data())}));
    if (id.state != CmState::bound) return fail(Cause::bad_argument, "this rdma_cm id cannot listen any more");
    if (!port_is_free(id, id.local, true))
        return refusal(EADDRINUSE, fmt::format("rdma_cm port {} is in use", id.local.port));
    id.backlog = command.backlog != 0 ? std::min(command.backlog, longest_backlog) : longest_backlog;
    id.state = CmState::listening;
    owners_.add(MadOwners::listener(port_key(id.port_space, id.local.port)), id.channel->runs);
    return {};
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_resolve_ip& command) {
    PVROCE_LET(dest, ip_address(command.dst_addr));
    const Gid any = dest.gid.is_ipv4() ? Gid::from_ipv4(std::array<u8, 4>{}.data()) : Gid{};
    if (id.state == CmState::idle) PVROCE_TRY(bind(id, ip_address(command.src_addr).value_or(SocketAddress{any})));
    if (id.state != CmState::bound || id.local.gid.is_ipv4() != dest.gid.is_ipv4()) {
        return fail(Cause::bad_argument, "this rdma_cm id cannot resolve {}", dest.gid.text());
    }
    // A wildcard means this host.
    if (dest.is_wildcard()) {
        const auto& own = router_.device().gids.entries();
        const auto first = std::ranges::find_if(own, [&](const rm::GidEntry& entry) {
            return !entry.gid.is_empty() && entry.gid.is_ipv4() == any.is_ipv4() && covers(id.local, false, entry.gid);
        });
        if (first != own.end()) dest.gid = first->gid;
    }
    id.remote = dest;
    id.state = CmState::resolving;
    id.resolve_by = Clock::now() + std::chrono::milliseconds{command.timeout_ms};
    resolve(id);
    return {};
}

void ConnectionManager::resolve(CmId& id) {
    const SocketAddress& dest = id.remote;
    const auto source = router_.index_of(id.local.gid);
    const Result<Path> path = source ? router_.path(*source, dest.gid) : router_.route(dest.gid, dest.scope);
    const bool is_pending = !path && path.error().cause == Cause::neighbour_pending;
    if (is_pending && Clock::now() < id.resolve_by) return id.timer.start(Router::retry_interval);
    id.state = path ? CmState::address_resolved : CmState::bound;
    if (!path) return post(id, CmEventType::address_error, is_pending ? -ETIMEDOUT : -path.error().code);
    id.path = *path;
    id.local.gid = path->source;
    post(id, CmEventType::address_resolved);
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_resolve_route& /*command*/) {
    if (id.state != CmState::address_resolved)
        return fail(Cause::bad_argument, "rdma_resolve_route needs a resolved address");
    id.state = CmState::route_resolved;
    if (id.own_ack_timeout) id.terms.packet_life_time = life_time_within(*id.own_ack_timeout);
    post(id, CmEventType::route_resolved);
    return {};
}

Result<rdma_ucm_create_id_resp> ConnectionManager::run(CmId& id, const rdma_ucm_join_ip_mcast& command) {
    PVROCE_LET(group, ip_address(command.addr));
    const auto source = router_.index_of(id.local.gid);
    if (!id.is_datagram || !source || !group.gid.is_multicast() ||
        id.memberships.size() == abi::limits::multicast_groups) {
        return fail(Cause::bad_argument, "joining {} needs a multicast address, and a datagram id with an address",
                    group.gid.text());
    }
    PVROCE_LET(path, router_.path(*source, group.gid));
    const u32 membership = ++last_handle_;
    id.memberships[membership] = {command.uid};
    members_[membership] = &id;
    rdma_ucm_event_resp body{command.uid, id.handle, raw(CmEventType::multicast_join)};
    body.param.ud = {raw(Qpn::multicast), datagram_qkey, address_of(path, id.terms)};
    id.channel->push({id.handle, membership, body});
    return rdma_ucm_create_id_resp{membership};
}

}  // namespace pvroce::cm
