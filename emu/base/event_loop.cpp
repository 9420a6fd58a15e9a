#include "emu/base/event_loop.hpp"

#include <sys/epoll.h>

#include <algorithm>

namespace pvroce {

EventLoop::Watch::Watch(EventLoop& loop, int fd, Task handler) : loop_{loop}, fd_{fd}, id_{++loop.last_id_} {
    loop_.handlers_.emplace(id_, std::make_shared<Task>(std::move(handler)));
    want(true);
}

EventLoop::Watch::~Watch() {
    want(false);
    loop_.handlers_.erase(id_);
}

void EventLoop::Watch::want(bool reading, bool writing) {
    const u32 events = (reading ? u32{EPOLLIN} : 0) | (writing ? u32{EPOLLOUT} : 0);
    if (events == events_) return;
    // A descriptor that stays in the set reports a hang-up whatever is wanted, so a pause takes it out.
    const int change = events_ == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
    epoll_event event{events, {.u64 = id_}};
    epoll_ctl(loop_.epoll_.get(), events == 0 ? EPOLL_CTL_DEL : change, fd_, &event);
    events_ = events;
}

void EventLoop::Timer::start(Duration delay) {
    cancel();
    position_ = loop_.timers_.emplace(Clock::now() + delay, this);
    running_ = true;
}

void EventLoop::Timer::cancel() {
    if (std::exchange(running_, false)) loop_.timers_.erase(position_);
}

Result<std::unique_ptr<EventLoop>> EventLoop::create() {
    PVROCE_LET(epoll, Fd::adopt(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"));
    PVROCE_LET(wakeup, make_eventfd());
    return std::unique_ptr<EventLoop>{new EventLoop{std::move(epoll), std::move(wakeup)}};
}

EventLoop::EventLoop(Fd epoll, Fd wakeup)
    : epoll_{std::move(epoll)},
      wakeup_{std::move(wakeup)},
      wakeup_watch_{*this, wakeup_.get(), [this] { run_posted(); }} {}

void EventLoop::post(Task task) {
    const std::lock_guard lock{posted_mutex_};
    posted_.push_back(std::move(task));
    eventfd_write(wakeup_.get(), 1);
}

void EventLoop::post_after(Duration delay, Task task) {
    post([this, delay, task = std::move(task)] {
        const auto place = delayed_.emplace(delayed_.end());
        place
            ->emplace(*this,
                      [this, place, task] {
                          delayed_.erase(place);
                          task();
                      })
            .start(delay);
    });
}

void EventLoop::run_until(const std::function<bool()>& finished) {
    std::array<epoll_event, 64> events{};
    while (!finished()) {
        const int count = epoll_wait(epoll_.get(), events.data(), events.size(), milliseconds_to_wait());
        for (int i = 0; i < count; ++i) {
            const u64 id = events[i].data.u64;
            if (const auto found = handlers_.find(id); found != handlers_.end()) {
                const std::shared_ptr<Task> handler = found->second;
                (*handler)();
            }
        }
        run_timers();
    }
}

int EventLoop::milliseconds_to_wait() const {
    if (timers_.empty()) return -1;
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(timers_.begin()->first - Clock::now());
    return static_cast<int>(std::clamp<std::int64_t>(wait.count(), 0, 60'000));
}

void EventLoop::run_timers() {
    const Time now = Clock::now();
    while (!timers_.empty() && timers_.begin()->first <= now) {
        Timer& timer = *timers_.begin()->second;
        timer.cancel();
        // A copy, because the handler may destroy its own timer.
        Task{timer.handler_}();
    }
}

void EventLoop::run_posted() {
    eventfd_t count = 0;
    eventfd_read(wakeup_.get(), &count);
    std::vector<Task> tasks;
    {
        const std::lock_guard lock{posted_mutex_};
        tasks.swap(posted_);
    }
    for (const Task& task : tasks) task();
}

}  // namespace pvroce
