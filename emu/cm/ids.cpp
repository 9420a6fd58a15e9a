// The life of channels and ids, and the events between them.
#include "emu/cm/connection_manager.hpp"

namespace pvroce::cm {

Result<CmChannel*> ConnectionManager::open_channel(pid_t pid, const abi::Runs& runs, Fd& client_end) {
    PVROCE_LET(pipe, EventPipe::create(loop_, client_end, [] {}));
    const u32 handle = ++last_handle_;
    return (channels_[handle] = std::make_unique<CmChannel>(handle, pid, runs, std::move(pipe))).get();
}

void ConnectionManager::close_channel(CmChannel& channel) {
    channel.withdraw_all();
    while (!channel.ids.empty()) destroy(*ids_.at(*channel.ids.begin()));
    channels_.erase(channels_.find(channel.handle));
}

// A random handle keeps a late message from matching a new id, even across a restart.
CmId& ConnectionManager::add_id(CmChannel& channel, u16 port_space) {
    u32 handle = 0;
    // librdmacm keeps handles in an int.
    while (handle == 0 || ids_.contains(handle)) handle = static_cast<u32>(random_() >> 33);
    CmId& id = *(ids_[handle] = std::make_unique<CmId>(loop_, [this, handle] { on_timer(*ids_.at(handle)); }));
    id.handle = handle;
    id.channel = &channel;
    id.port_space = port_space;
    id.is_datagram = port_space != RDMA_PS_TCP;
    id.terms.qkey = datagram_qkey;
    id.terms.rq_psn = random_() & mask_24_bits;
    channel.ids.insert(handle);
    owners_.add(handle, channel.runs);
    return id;
}

Result<CmId*> ConnectionManager::own_id(const CmChannel& channel, u32 handle) {
    if (!channel.ids.contains(handle))
        return fail(Cause::bad_handle, "there is no rdma_cm id {} on this channel", handle);
    return ids_.at(handle).get();
}

void ConnectionManager::destroy(CmId& id) {
    CmChannel& channel = *std::exchange(id.channel, nullptr);
    channel.ids.erase(id.handle);
    release_port(id);
    for (const auto& [membership, details] : id.memberships) members_.erase(membership);
    // Requests that the program never saw go with their listener.
    for (const CmEvent& event : channel.withdraw(id.handle)) {
        if (event.body.id != id.handle && channel.ids.contains(event.body.id)) destroy(*ids_.at(event.body.id));
    }
    hang_up(id);
    if (!id.timer.running()) erase(id);
}

void ConnectionManager::erase(CmId& id) {
    if (const auto found = requests_.find({id.path.dest, id.remote_id});
        found != requests_.end() && found->second == &id) {
        requests_.erase(found);
    }
    owners_.remove(id.handle);
    ids_.erase(ids_.find(id.handle));
}

bool ConnectionManager::is_disconnecting(u32 run) const {
    return std::ranges::any_of(ids_, [&](const auto& entry) {
        return entry.second->state == CmState::dreq_sent && entry.second->channel == nullptr &&
               owners_.find(entry.first).within(run);
    });
}

// As in Linux, a passive id has no events until it is accepted, because librdmacm could not name it.
void ConnectionManager::post(CmId& id, CmEventType type, int status, rdma_ucm_event_resp body) {
    if (id.channel == nullptr || id.uid == 0) return;
    body.uid = id.uid;
    body.id = id.handle;
    body.event = raw(type);
    body.status = static_cast<u32>(status);
    id.channel->push({id.handle, 0, body});
}

std::optional<rdma_ucm_event_resp> ConnectionManager::fetch_event(CmChannel& channel, u64 number) {
    const auto event = channel.take(number);
    if (!event) return std::nullopt;
    CmId& owner = *ids_.at(event->owner);
    ++owner.events_reported;
    if (event->membership != 0) ++owner.memberships.at(event->membership).events_reported;
    if (event->body.event == raw(CmEventType::connect_request)) --owner.waiting;
    return event->body;
}

Result<u32> ConnectionManager::migrate(CmChannel& to, u32 handle, u32 old_channel) {
    const auto found = channels_.find(old_channel);
    if (found == channels_.end() || found->second->pid != to.pid) {
        return fail(Cause::bad_handle, "the id's channel is not this process's");
    }
    CmChannel& from = *found->second;
    PVROCE_LET(id, own_id(from, handle));
    const auto move = [&](u32 moving) {
        if (from.ids.erase(moving) == 0) return;
        to.ids.insert(moving);
        ids_.at(moving)->channel = &to;
    };
    move(handle);
    for (const CmEvent& event : from.withdraw(handle)) {
        move(event.body.id);
        to.push(event);
    }
    return id->events_reported;
}

}  // namespace pvroce::cm
