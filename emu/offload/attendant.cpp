#include "emu/offload/attendant.hpp"

#include <poll.h>

#include "emu/base/types.hpp"

namespace pvroce::offload {

void Attendant::start(int fd, std::function<bool()> watch) {
    thread_ = std::thread{[this, fd, watch = std::move(watch)] { run(fd, watch); }};
    pthread_setname_np(thread_.native_handle(), "pvroce-card");
}

void Attendant::stop() {
    stopping_ = true;
    eventfd_write(wakeup_.get(), 1);
    if (thread_.joinable()) thread_.join();
    errands_.clear();
}

void Attendant::post(Errand errand) {
    const std::lock_guard lock{mutex_};
    errands_.push_back(std::move(errand));
    if (errands_.size() == 1) eventfd_write(wakeup_.get(), 1);
}

std::size_t Attendant::backlog() {
    const std::lock_guard lock{mutex_};
    return errands_.size();
}

Attendant::Errand Attendant::take() {
    const std::lock_guard lock{mutex_};
    if (errands_.empty()) return nullptr;
    Errand errand = std::move(errands_.front());
    errands_.pop_front();
    return errand;
}

void Attendant::run(int fd, const std::function<bool()>& watch) {
    constexpr std::chrono::milliseconds interval{500};
    std::array<pollfd, 2> fds{{{wakeup_.get(), POLLIN, 0}, {fd, POLLIN, 0}}};
    pollfd& watched = fds[1];
    for (Time due = Clock::now() + interval; !stopping_;) {
        const Errand errand = take();
        if (errand) errand();
        poll(fds.data(), fds.size(), errand ? 0 : static_cast<int>(interval.count()));
        if (eventfd_t ignored = 0; fds[0].revents != 0) eventfd_read(wakeup_.get(), &ignored);
        if (watched.fd < 0 || (watched.revents == 0 && Clock::now() < due)) continue;
        if (!watch()) watched.fd = -1;
        due = Clock::now() + interval;
    }
}

}  // namespace pvroce::offload
