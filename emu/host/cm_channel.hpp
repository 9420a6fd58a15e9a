// An rdma_cm event channel: the events that a program has yet to fetch.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <map>
#include <set>

#include "emu/abi/runs.hpp"
#include "emu/host/event_pipe.hpp"

namespace pvroce::host {

// The values of librdmacm's rdma_cm_event_type.
enum class CmEventType : u32 {
    address_resolved,
    address_error,
    route_resolved,
    route_error,
    connect_request,
    connect_response,
    connect_error,
    unreachable,
    rejected,
    established,
    disconnected,
    multicast_join = 12,
    timewait_exit = 15,
};

struct CmEvent {
    // The id that has to acknowledge it, which for a connection request is the listener.
    u32 owner = 0;
    u32 membership = 0;
    rdma_ucm_event_resp body{};
};

class CmChannel {
public:
    CmChannel(u32 channel_handle, pid_t process, const abi::Runs& under, std::shared_ptr<EventPipe> pipe)
        : handle{channel_handle}, pid{process}, runs{under}, pipe_{std::move(pipe)} {}

    [[nodiscard]] std::size_t pending() const { return events_.size(); }

    void push(const CmEvent& event) {
        if (pipe_->push(++last_number_)) events_.emplace(last_number_, event);
    }

    std::optional<CmEvent> take(u64 number) {
        const auto found = events_.extract(number);
        return found ? std::optional{found.mapped()} : std::nullopt;
    }

    template <class Predicate>
    std::vector<CmEvent> withdraw(Predicate matches) {
        std::vector<CmEvent> taken;
        std::erase_if(events_, [&](const auto& entry) {
            if (matches(entry.second)) taken.push_back(entry.second);
            return matches(entry.second);
        });
        if (!taken.empty()) pipe_->withdraw([this](u64 number) { return !events_.contains(number); });
        return taken;
    }

    const u32 handle;
    const pid_t pid;
    const abi::Runs runs;
    std::set<u32> ids;

private:
    std::shared_ptr<EventPipe> pipe_;
    std::map<u64, CmEvent> events_;
    u64 last_number_ = 0;
};

}  // namespace pvroce::host
