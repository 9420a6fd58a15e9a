#include "emu/host/event_pipe.hpp"

#include <fcntl.h>

#include "emu/abi/limits.hpp"

namespace pvroce::host {

Result<std::shared_ptr<EventPipe>> EventPipe::create(EventLoop& loop, Fd& client_end) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return system_failure("pipe");
    client_end = Fd{ends[0]};
    Fd writer{ends[1]};
    fcntl(writer.get(), F_SETFL, O_NONBLOCK);
    const std::string path = "/proc/self/fd/" + std::to_string(client_end.get());
    PVROCE_LET(reader, Fd::adopt(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), path));
    return std::make_shared<EventPipe>(loop, std::move(reader), std::move(writer));
}

bool EventPipe::push(u64 event) {
    const std::lock_guard lock{mutex_};
    if (backlog_.size() >= abi::limits::event_backlog) return false;
    backlog_.push_back(event);
    if (!retry_due_) drain();
    return true;
}

void EventPipe::withdraw(const std::function<bool(u64)>& matches) {
    const std::lock_guard lock{mutex_};
    std::vector<u64> unread;
    std::array<u64, 512> chunk;
    // Bounded, because a client can open its pipe for writing.
    for (ssize_t size = 0; unread.size() + backlog_.size() < abi::limits::event_backlog &&
                           (size = read(reader_.get(), chunk.data(), sizeof chunk)) > 0;) {
        unread.insert(unread.end(), chunk.begin(), chunk.begin() + size / static_cast<ssize_t>(sizeof(u64)));
    }
    backlog_.insert(backlog_.begin(), unread.begin(), unread.end());
    std::erase_if(backlog_, matches);
    drain();
}

void EventPipe::drain() {
    while (!backlog_.empty() && write(writer_.get(), &backlog_.front(), sizeof(u64)) > 0) backlog_.pop_front();
    if (backlog_.empty() || std::exchange(retry_due_, true)) return;
    loop_.post_after(std::chrono::milliseconds{2}, [weak = weak_from_this()] {
        if (const auto self = weak.lock()) {
            const std::lock_guard lock{self->mutex_};
            self->retry_due_ = false;
            self->drain();
        }
    });
}

}  // namespace pvroce::host
