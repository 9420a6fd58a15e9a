// The thread that does for one offloaded VM whatever can block, so that it delays no poll core and no other VM.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "emu/base/fd.hpp"

namespace pvroce::offload {

class SlowPathThread {
public:
    using Task = std::function<void()>;

    explicit SlowPathThread(Fd wakeup) : wakeup_{std::move(wakeup)} {}
    SlowPathThread(const SlowPathThread&) = delete;
    SlowPathThread& operator=(const SlowPathThread&) = delete;
    ~SlowPathThread() { stop(); }

    // Calls `watch` when `fd` is readable, and twice a second, until it returns false.
    void start(int fd, std::function<bool()> watch);
    // Tasks that are waiting are dropped.
    void stop();
    // Any thread may call these.
    void post(Task task);
    [[nodiscard]] std::size_t backlog();

private:
    void run(int fd, const std::function<bool()>& watch);
    Task take();

    Fd wakeup_;
    std::mutex mutex_;
    std::deque<Task> tasks_;
    std::atomic<bool> stopping_{false};
    std::thread thread_;
};

}  // namespace pvroce::offload
