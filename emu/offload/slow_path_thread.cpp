#include "emu/offload/slow_path_thread.hpp"

#include <poll.h>

#include "emu/base/types.hpp"

namespace pvroce::offload {

void SlowPathThread::start(int fd, std::function<bool()> watch) {
    thread_ = std::thread{[this, fd, watch = std::move(watch)] { run(fd, watch); }};
    pthread_setname_np(thread_.native_handle(), "pvroce-card");
}

void SlowPathThread::stop() {
    stopping_ = true;
    eventfd_write(wakeup_.get(), 1);
    if (thread_.joinable()) thread_.join();
    tasks_.clear();
}

void SlowPathThread::post(Task task) {
    const std::lock_guard lock{mutex_};
    tasks_.push_back(std::move(task));
    if (tasks_.size() == 1) eventfd_write(wakeup_.get(), 1);
}

std::size_t SlowPathThread::backlog() {
    const std::lock_guard lock{mutex_};
    return tasks_.size();
}

SlowPathThread::Task SlowPathThread::take() {
    const std::lock_guard lock{mutex_};
    if (tasks_.empty()) return nullptr;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
}

void SlowPathThread::run(int fd, const std::function<bool()>& watch) {
    constexpr std::chrono::milliseconds interval{500};
    std::array<pollfd, 2> fds{{{wakeup_.get(), POLLIN, 0}, {fd, POLLIN, 0}}};
    pollfd& watched = fds[1];
    for (Time due = Clock::now() + interval; !stopping_;) {
        const Task task = take();
        if (task) task();
        poll(fds.data(), fds.size(), task ? 0 : static_cast<int>(interval.count()));
        if (eventfd_t ignored = 0; fds[0].revents != 0) eventfd_read(wakeup_.get(), &ignored);
        if (watched.fd < 0 || (watched.revents == 0 && Clock::now() < due)) continue;
        if (!watch()) watched.fd = -1;
        due = Clock::now() + interval;
    }
}

}  // namespace pvroce::offload
