// The control thread's loop. All but post() and post_after() must be called on that thread.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "emu/base/fd.hpp"
#include "emu/base/types.hpp"

namespace pvroce {

using Task = std::function<void()>;

class EventLoop {
public:
    // Calls its handler while a descriptor is ready. It must be destroyed before the descriptor is closed.
    class Watch {
    public:
        Watch(EventLoop& loop, int fd, Task handler);
        Watch(const Watch&) = delete;
        Watch& operator=(const Watch&) = delete;
        ~Watch();

        void want(bool reading, bool writing = false);

    private:
        EventLoop& loop_;
        int fd_;
        u64 id_;
        u32 events_ = 0;
    };

    class Timer {
    public:
        Timer(EventLoop& loop, Task handler) : loop_{loop}, handler_{std::move(handler)} {}
        Timer(const Timer&) = delete;
        Timer& operator=(const Timer&) = delete;
        ~Timer() { cancel(); }

        void start(Duration delay);
        void cancel();
        [[nodiscard]] bool running() const { return running_; }

    private:
        friend EventLoop;
        EventLoop& loop_;
        Task handler_;
        std::multimap<Time, Timer*>::iterator position_;
        bool running_ = false;
    };

    static Result<std::unique_ptr<EventLoop>> create();

    void post(Task task);
    void post_after(Duration delay, Task task);
    void run_until(const std::function<bool()>& finished);

private:
    EventLoop(Fd epoll, Fd wakeup);
    int milliseconds_to_wait() const;
    void run_timers();
    void run_posted();

    Fd epoll_;
    Fd wakeup_;
    u64 last_id_ = 0;
    // Shared, because a handler may destroy its own watch.
    std::map<u64, std::shared_ptr<Task>> handlers_;
    std::multimap<Time, Timer*> timers_;
    std::list<std::optional<Timer>> delayed_;
    std::mutex posted_mutex_;
    std::vector<Task> posted_;
    Watch wakeup_watch_;
};

// Runs slow work away from the control thread and the poll cores.
class Workers {
public:
    virtual ~Workers() = default;
    // `then` runs on the control thread afterwards.
    virtual void run(Task work, Task then) = 0;
};

}  // namespace pvroce
