// Every program's channels, ids and multicast memberships, and the events that pass from an id to its channel. It turns
// what the protocol reports into rdma_cm's events. For the control thread.
#pragma once

#include "emu/cm/protocol.hpp"
#include "emu/cm/saved.hpp"

namespace pvroce::cm {

class IdTable final : public Consumer {
public:
    static constexpr u32 most_ids_in_a_channel = 32'768;

    IdTable(EventLoop& loop, PortSpace& ports, Protocol& protocol) : loop_{loop}, ports_{ports}, protocol_{protocol} {}

    // Also gives the descriptor that the program polls.
    Result<CmChannel*> open_channel(pid_t pid, const abi::Runs& runs, Fd& client_end);
    void close_channel(CmChannel& channel);
    // Null if there is none.
    [[nodiscard]] CmChannel* find_channel(u32 handle) const {
        const auto found = channels_.find(handle);
        return found != channels_.end() ? found->second.get() : nullptr;
    }

    void save(SavedCm& saved) const;
    // The protocol has its connections again by now.
    Result<> restore(SavedCm& saved);

    Result<CmId*> create(CmChannel& channel, u16 port_space);
    [[nodiscard]] const std::map<u32, CmId>& all() const { return ids_; }
    // Null if there is none.
    CmId* find(u32 handle);
    // Fails unless the id is on that channel.
    Result<CmId*> find_on(const CmChannel& channel, u32 handle);
    void destroy(CmId& id);
    // Moves an id and its unread events to another channel of its process. Gives its count of reported events.
    Result<u32> migrate(CmChannel& to, u32 handle, u32 old_channel);

    // Posts the event that says so, and gives the membership's handle.
    u32 join_group(CmId& id, u64 uid, const Path& path);
    // Gives the membership's count of reported events.
    u32 leave_group(CmId& id, u32 membership);
    Result<CmId*> find_member(const CmChannel& channel, u32 membership);

    static void post(const CmId& id, CmEventType type, int status = 0, rdma_ucm_event_resp body = {});
    // `number` is what the program read from the channel's descriptor. Gives nothing if that event has been withdrawn.
    std::optional<rdma_ucm_event_resp> fetch_event(CmChannel& channel, u64 number);

    [[nodiscard]] std::optional<Listener> find_listener(u64 service, const Path& back, bool is_datagram) const override;
    void on_request(const Listener& listener, CmConnection& connection, const wire::IpHeader& addresses,
                    const Offer& offer) override;
    void on_event(const CmConnection& connection, CmEventType type, int status, const Offer& offer) override;
    void on_sidr_rep(const CmConnection& connection, int status, const Offer& offer) override;

private:
    CmId& add(CmChannel& channel, u16 port_space, CmConnection& connection);
    Result<> restore(const SavedId& saved);

    EventLoop& loop_;
    PortSpace& ports_;
    Protocol& protocol_;
    // Channels and memberships take their handles from this.
    u32 last_handle_ = 0;
    std::map<u32, std::unique_ptr<CmChannel>> channels_;
    std::map<u32, CmId> ids_;
    // The id that has each multicast membership.
    std::map<u32, CmId*> members_;
};

}  // namespace pvroce::cm
