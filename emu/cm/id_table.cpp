#include "emu/cm/id_table.hpp"

#include "emu/cm/attributes.hpp"

namespace pvroce::cm {
namespace {

template <class Parameters>
void attach(Parameters& parameters, ConstBytes private_data) {
    std::ranges::copy(private_data, parameters.private_data);
    parameters.private_data_len = static_cast<u8>(private_data.size());
}

rdma_ucm_event_resp connected_event(const Offer& offer) {
    rdma_ucm_event_resp body{};
    body.param.conn = {.qp_num = offer.qpn,
                       .srq = static_cast<u8>(offer.srq),
                       .responder_resources = offer.responder_resources,
                       .initiator_depth = offer.initiator_depth,
                       .flow_control = static_cast<u8>(offer.flow_control),
                       .retry_count = offer.retry_count,
                       .rnr_retry_count = offer.rnr_retry};
    attach(body.param.conn, offer.private_data);
    return body;
}

rdma_ucm_event_resp datagram_event(const Offer& offer, const ib_uverbs_ah_attr& address) {
    rdma_ucm_event_resp body{};
    body.param.ud = {offer.qpn, offer.qkey, address};
    attach(body.param.ud, offer.private_data);
    return body;
}

rdma_ucm_event_resp with_header(rdma_ucm_event_resp body, u64 uid, u32 handle, CmEventType type, int status = 0) {
    body.uid = uid;
    body.id = handle;
    body.event = raw(type);
    body.status = static_cast<u32>(status);
    return body;
}

void explain_failure(const CmId& id, CmEventType type, int status) {
    using wire::cm::Reason;
    const auto say = [&id](std::string_view problem) {
        id.channel->explain(fmt::format("the connection to {} port {} failed: {}", id.connection->path.dest_text(),
                                        id.remote.port, problem));
    };
    const bool uses_udp_port = id.connection->path.uses_udp_port();
    if (type == CmEventType::unreachable && status == -ETIMEDOUT) {
        say(uses_udp_port ? "it does not answer, so check that it runs with --udp, and that UDP port 4791 is open both "
                            "ways with no NAT between"
                          : "it timed out, so check the link, and that the program there calls rdma_accept or "
                            "rdma_reject for each request");
    } else if (type == CmEventType::unreachable ||
               (type == CmEventType::rejected && status == raw(Reason::invalid_service))) {
        say(uses_udp_port ? "no program listens on that port there, or none that runs with --udp and hears this address"
                          : "no program listens on that port and address, so start the server first");
    } else if (type == CmEventType::rejected && status == raw(Reason::invalid_mtu)) {
        say(fmt::format("its link is too narrow for path_mtu {}, so give both ends the same MTU",
                        id.connection->path.mtu));
    }
}

}  // namespace

Result<CmChannel*> IdTable::open_channel(pid_t pid, const abi::Runs& runs, Fd& client_end) {
    PVROCE_LET(pipe, EventPipe::create(loop_, client_end, [] {}));
    const u32 handle = ++last_handle_;
    return (channels_[handle] = std::make_unique<CmChannel>(handle, pid, runs, std::move(pipe))).get();
}

void IdTable::close_channel(CmChannel& channel) {
    channel.withdraw_all();
    while (!channel.ids.empty()) destroy(ids_.at(*channel.ids.begin()));
    channels_.erase(channels_.find(channel.handle));
}

Result<CmId*> IdTable::create(CmChannel& channel, u16 port_space) {
    if (channel.ids.size() >= most_ids_in_a_channel)
        return fail(Cause::limit_reached, "a channel has at most {} rdma_cm ids", most_ids_in_a_channel);
    return &add(channel, port_space, protocol_.create(port_space != RDMA_PS_TCP, channel.runs));
}

CmId& IdTable::add(CmChannel& channel, u16 port_space, CmConnection& connection) {
    CmId& id = ids_[connection.local_id];
    id.handle = connection.local_id;
    id.channel = &channel;
    id.connection = &connection;
    id.local.port_space = port_space;
    channel.ids.insert(id.handle);
    return id;
}

CmId* IdTable::find(u32 handle) {
    const auto found = ids_.find(handle);
    return found != ids_.end() ? &found->second : nullptr;
}

Result<CmId*> IdTable::find_on(const CmChannel& channel, u32 handle) {
    if (!channel.ids.contains(handle))
        return fail(Cause::bad_handle, "there is no rdma_cm id {} on this channel", handle);
    return &ids_.at(handle);
}

void IdTable::destroy(CmId& id) {
    CmChannel& channel = *id.channel;
    channel.ids.erase(id.handle);
    ports_.release(id.local);
    for (const auto& [membership, details] : id.memberships) members_.erase(membership);
    // The ids of connection requests that the program never fetched go with their listener.
    for (const CmEvent& event : channel.withdraw(id.handle)) {
        if (channel.ids.contains(event.body.id)) destroy(ids_.at(event.body.id));
    }
    protocol_.release(*id.connection);
    ids_.erase(ids_.find(id.handle));
}

Result<u32> IdTable::migrate(CmChannel& to, u32 handle, u32 old_channel) {
    const auto found = channels_.find(old_channel);
    if (found == channels_.end() || found->second->pid != to.pid)
        return fail(Cause::bad_handle, "the id's channel is not this process's");
    CmChannel& from = *found->second;
    PVROCE_LET(id, find_on(from, handle));
    const auto move = [&](u32 moving) {
        if (from.ids.erase(moving) == 0) return;
        to.ids.insert(moving);
        ids_.at(moving).channel = &to;
    };
    move(handle);
    // A listener takes along the ids of the connection requests that have not been fetched.
    for (const CmEvent& event : from.withdraw(handle)) {
        move(event.body.id);
        to.push(event);
    }
    return id->events_reported;
}

u32 IdTable::join_group(CmId& id, u64 uid, const Path& path) {
    const u32 membership = ++last_handle_;
    id.memberships[membership] = {};
    members_[membership] = &id;
    const rdma_ucm_event_resp body =
        datagram_event({.qpn = raw(Qpn::multicast), .qkey = datagram_qkey}, address_vector(path, id.connection->qp));
    id.channel->push({id.handle, membership, with_header(body, uid, id.handle, CmEventType::multicast_join)});
    return membership;
}

Result<CmId*> IdTable::find_member(const CmChannel& channel, u32 membership) {
    const auto found = members_.find(membership);
    if (found == members_.end() || found->second->channel != &channel)
        return fail(Cause::bad_handle, "no id on this channel is in that multicast group");
    return found->second;
}

u32 IdTable::leave_group(CmId& id, u32 membership) {
    members_.erase(membership);
    id.channel->withdraw(id.handle, membership);
    return id.memberships.extract(membership).mapped().events_reported;
}

// As in Linux, a passive id has no events until it is accepted, because librdmacm could not tell whose they are.
void IdTable::post(const CmId& id, CmEventType type, int status, rdma_ucm_event_resp body) {
    if (id.uid != 0) id.channel->push({id.handle, 0, with_header(body, id.uid, id.handle, type, status)});
}

std::optional<rdma_ucm_event_resp> IdTable::fetch_event(CmChannel& channel, u64 number) {
    const auto event = channel.take(number);
    if (!event) return std::nullopt;
    CmId& owner = ids_.at(event->owner);
    ++owner.events_reported;
    if (event->membership != 0) ++owner.memberships.at(event->membership).events_reported;
    if (event->body.event == raw(CmEventType::connect_request)) --owner.unfetched_requests;
    return event->body;
}

std::optional<Consumer::Listener> IdTable::find_listener(u64 service, const Path& back, bool is_datagram) const {
    const auto handle = ports_.find_listener(service, back.source, back.dest);
    if (!handle) return std::nullopt;
    const CmId& id = ids_.at(*handle);
    if (id.connection->is_datagram != is_datagram) return std::nullopt;
    if (back.uses_udp_port() && !(id.channel->udp && id.channel->udp->hears(back.dest, back.source)))
        return std::nullopt;
    const bool has_room = id.unfetched_requests < id.backlog && id.channel->ids.size() < most_ids_in_a_channel;
    return Listener{id.handle, has_room, id.channel->runs};
}

void IdTable::on_request(const Listener& listener, CmConnection& connection, const wire::IpHeader& addresses,
                         const Offer& offer) {
    CmId& parent = ids_.at(listener.handle);
    CmId& id = add(*parent.channel, parent.local.port_space, connection);
    id.state = IdState::has_peer;
    id.local.address = {connection.path.source, parent.local.address.port};
    id.remote = {addresses.source, addresses.source_port};
    ++parent.unfetched_requests;
    const rdma_ucm_event_resp body = connection.is_datagram ? datagram_event(offer, {}) : connected_event(offer);
    parent.channel->push({parent.handle, 0, with_header(body, parent.uid, id.handle, CmEventType::connect_request)});
}

void IdTable::on_event(const CmConnection& connection, CmEventType type, int status, const Offer& offer) {
    const CmId& id = ids_.at(connection.local_id);
    explain_failure(id, type, status);
    post(id, type, status, connected_event(offer));
}

void IdTable::on_sidr_rep(const CmConnection& connection, int status, const Offer& offer) {
    // The status of a SIDR reply that says that nothing has that port.
    constexpr int unsupported_service = 1;
    if (status == unsupported_service) explain_failure(ids_.at(connection.local_id), CmEventType::unreachable, status);
    post(ids_.at(connection.local_id), status == 0 ? CmEventType::established : CmEventType::unreachable, status,
         datagram_event(offer, address_vector(connection.path, connection.qp)));
}

}  // namespace pvroce::cm
