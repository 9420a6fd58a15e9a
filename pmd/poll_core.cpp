#include "pmd/poll_core.hpp"

#include <sys/epoll.h>
#include <sys/prctl.h>

namespace pvroce::pmd {
namespace {

// Far longer than a turn, and than most waits for a CPU.
constexpr std::chrono::milliseconds stalls_after{50};

// Says who has woken the core: nobody in particular, a poller by its address, or a context by its serial.
constexpr u64 from_context = 1;
u64 wakeup_tag(const rm::Context& context) { return u64{context.serial()} << 1 | from_context; }

// Edge-triggered, so that a wake-up costs no read.
void add_wakeup(const Fd& epoll, int fd, u64 tag = 0) {
    epoll_event event{EPOLLIN | EPOLLET, {.u64 = tag}};
    epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event);
}

int wait_for_events(const Fd& epoll, std::span<epoll_event> events, Time deadline) {
    const auto most = static_cast<int>(events.size());
    if (deadline == never) return epoll_wait(epoll.get(), events.data(), most, -1);
    if (deadline == Time::min()) return epoll_wait(epoll.get(), events.data(), most, 0);
    const Duration wait = std::max(deadline - Clock::now(), Duration{0});
    const timespec timeout{wait.count() / std::nano::den, wait.count() % std::nano::den};
    const int count = epoll_pwait2(epoll.get(), events.data(), most, &timeout, nullptr);
    if (count >= 0 || errno == EINTR) return count;
    // Kernels before 5.11, and some sandboxes, offer only milliseconds.
    return epoll_wait(epoll.get(), events.data(), most,
                      static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(wait).count()));
}

// For what cannot wake a core. The wait that it adds stays a small share of the silence before it.
Duration nap_after(Duration idle_for) {
    using namespace std::chrono_literals;
    return std::clamp<Duration>(idle_for / 8, 10us, 1ms);
}

}  // namespace

PollCore::PollCore(Fabric& fabric, u32 id, Fd epoll)
    : id_{id},
      mailbox_{fabric.mailboxes[id]},
      forwarder_{fabric, id, engine_},
      contexts_{id},
      epoll_{std::move(epoll)} {
    add_wakeup(epoll_, mailbox_.wakeup.get());
    if (id == 0 && fabric.port && fabric.port->wakeup_fd() >= 0) add_wakeup(epoll_, fabric.port->wakeup_fd());
}

void PollCore::start(const Pinning& pinning, Idle idle) {
    thread_ = std::thread{[this, pinning, idle] {
        pthread_setname_np(pthread_self(), fmt::format("pvroce-poll{}", id_).c_str());
        if (pinning) sched_setaffinity(0, sizeof *pinning, &*pinning);
        // Recovery timers are tens of microseconds, which the default slack would double.
        prctl(PR_SET_TIMERSLACK, 1000);
        // Gives the thread its own cache in the mbuf pool.
        rte_thread_register();
        run(IdlePolicy{idle, pinning.has_value()});
        rte_thread_unregister();
    }};
}

void PollCore::stop() {
    stopping_ = true;
    mailbox_.wake();
    if (thread_.joinable()) thread_.join();
}

bool PollCore::call(const std::function<void()>& work, bool waits_for_stall) {
    const auto gives_up = [&] { return !waits_for_stall && is_stalled(); };
    if (gives_up()) return false;
    std::unique_ptr<Call> call{new Call{work}};
    for (Call* const pointer = call.get(); calls_.push({&pointer, 1}) == 0;) {
        if (gives_up()) return false;
        std::this_thread::sleep_for(std::chrono::microseconds{100});
    }
    mailbox_.wake();
    for (const Time since = Clock::now(); !waits_for_stall;) {
        if (call->done.try_acquire_for(stalls_after / 10)) return true;
        // It is the time that counts here, because a core that cannot even wake shows no stalled turn.
        if (Clock::now() - since < stalls_after || (!is_stalled() && turn_began_.load() != never)) continue;
        if (call->is_claimed.exchange(true)) break;
        (void)call.release();
        return false;
    }
    call->done.acquire();
    return true;
}

void PollCore::wake_for(const rm::Context& context) {
    contexts_.announce(context.serial());
    mailbox_.wake();
}

bool PollCore::is_stalled() const { return turn_began_.load(std::memory_order_relaxed) < Clock::now() - stalls_after; }

void PollCore::watch(rm::Context& context) {
    contexts_.add(context);
    if (!context.wake_fds().empty()) add_wakeup(epoll_, context.wake_fds()[id_], wakeup_tag(context));
    if (rm::Poller* const poller = context.backend().poller(); poller != nullptr && poller->core == id_) {
        poller->serve(&context);
        pollers_.push_back(poller);
        add_wakeup(epoll_, poller->wakeup_fd(), reinterpret_cast<u64>(poller));
    }
}

void PollCore::unwatch(rm::Context& context) {
    contexts_.remove(context);
    if (!context.wake_fds().empty()) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, context.wake_fds()[id_], nullptr);
    if (rm::Poller* const poller = context.backend().poller(); std::erase(pollers_, poller) != 0) {
        poller->serve(nullptr);
        epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, poller->wakeup_fd(), nullptr);
    }
}

void PollCore::run(IdlePolicy policy) {
    grace_period.go_online();
    Time last_work = Clock::now();
    for (bool worked = false; !stopping_.load(std::memory_order_relaxed);) {
        const Time now = Clock::now();
        turn_began_.store(now, std::memory_order_relaxed);
        if (worked) busy_nanoseconds_ += (now - last_work).count();
        worked = turn(now);
        grace_period.note_quiescent();
        if (worked) {
            last_work = now;
        } else if (forwarder_.is_held_up()) {
            // The core that holds us up may be waiting for this CPU.
            std::this_thread::yield();
        } else if (!engine_.has_work() && !contexts_.is_mid_scan() && !has_run_call_ &&
                   policy.should_sleep(now, last_work, forwarder_.last_stream())) {
            sleep(now - last_work);
        }
    }
    grace_period.go_offline();
}

bool PollCore::turn(Time now) {
    constexpr std::chrono::microseconds look_interval{50};
    // A call is taken first and run last. By then the ACKs are out for all that its sender can have seen complete,
    // so destroying a QP does not strand its peer.
    Call* call = nullptr;
    calls_.pop({&call, 1});
    engine_.begin_turn(now);
    // Before a call too, which has to come after the doorbells that its sender rang.
    if ((!pollers_.empty() || contexts_.has_parked()) && (now >= next_look_ || call != nullptr)) {
        wait_for_wakeup(Time::min());
        next_look_ = now + look_interval;
    }
    bool worked = contexts_.answer_doorbells(now);
    worked |= forwarder_.turn();
    engine_.end_turn();
    forwarder_.end_turn();
    for (rm::Poller* const poller : pollers_) worked |= poller->poll(now);
    has_run_call_ = call != nullptr;
    if (call == nullptr) return worked;
    if (call->is_claimed.exchange(true)) {
        delete call;
    } else {
        call->work();
        engine_.completions.publish();
        call->done.release();
    }
    return worked;
}

void PollCore::wait_for_wakeup(Time deadline) {
    std::array<epoll_event, 64> events{};
    const int count = wait_for_events(epoll_, events, deadline);
    for (const epoll_event& event : std::span{events}.first(std::max(count, 0))) {
        if ((event.data.u64 & from_context) != 0) {
            contexts_.resume(static_cast<u32>(event.data.u64 >> 1), engine_.now());
        } else if (event.data.u64 != 0) {
            static_cast<rm::Poller*>(event.data.ptr)->notice();
        }
    }
}

bool PollCore::is_wanted() const {
    return stopping_ || !calls_.empty() || forwarder_.has_mail() || contexts_.has_rung();
}

void PollCore::sleep(Duration idle_for) {
    if (!std::ranges::all_of(pollers_, &rm::Poller::rest)) return;
    const auto set_asleep = [this](bool asleep) {
        mailbox_.asleep.store(asleep);
        contexts_.set_asleep(asleep);
    };
    // Whoever adds work does so and then looks at a flag; we set the flags and then look for work.
    set_asleep(true);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!is_wanted()) {
        const Time next_look =
            contexts_.scans() || forwarder_.must_poll() ? engine_.now() + nap_after(idle_for) : never;
        const Time until = std::min(deadline(), next_look);
        grace_period.go_offline();
        turn_began_.store(never, std::memory_order_relaxed);
        wait_for_wakeup(until);
        grace_period.go_online();
    }
    set_asleep(false);
}

}  // namespace pvroce::pmd
