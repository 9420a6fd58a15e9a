// A pipe of 8-byte events that a client can poll and read. The daemon never waits on it. Any thread may use it.
#pragma once

#include <deque>
#include <mutex>

#include "emu/base/event_loop.hpp"

namespace pvroce::host {

class EventPipe : public std::enable_shared_from_this<EventPipe> {
public:
    // Also gives the client's end.
    static Result<std::shared_ptr<EventPipe>> create(EventLoop& loop, Fd& client_end);

    EventPipe(EventLoop& loop, Fd reader, Fd writer)
        : loop_{loop}, reader_{std::move(reader)}, writer_{std::move(writer)} {}

    // Returns false if the client has left so many unread that this one is lost.
    bool push(u64 event);
    // Takes back unread events, so that the pipe is readable only while it has something to say.
    void withdraw(const std::function<bool(u64)>& matches);

private:
    void drain();

    EventLoop& loop_;
    // An open file of its own, so that the client's flags cannot make it block.
    Fd reader_;
    Fd writer_;
    std::mutex mutex_;
    std::deque<u64> backlog_;
    bool retry_due_ = false;
};

}  // namespace pvroce::host
