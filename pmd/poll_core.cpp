#include "pmd/poll_core.hpp"

#include <sys/epoll.h>
#include <sys/prctl.h>

namespace pvroce::pmd {
namespace {

// Edge-triggered, so that a wake-up costs no read.
void add_wakeup(const Fd& epoll, int fd, rm::Poller* poller = nullptr) {
    epoll_event event{EPOLLIN | EPOLLET, {poller}};
    epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event);
}

int wait_for_events(const Fd& epoll, std::span<epoll_event> events, Time deadline) {
    const auto most = static_cast<int>(events.size());
    if (deadline == never) return epoll_wait(epoll.get(), events.data(), most, -1);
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
    : fabric_{fabric},
      id_{id},
      mailbox_{fabric.mailboxes[id]},
      forwarder_{fabric, id, engine_},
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

void PollCore::call(const std::function<void()>& work) {
    Call call{work};
    Call* const pointer = &call;
    while (calls_.push({&pointer, 1}) == 0) std::this_thread::yield();
    mailbox_.wake();
    call.done.acquire();
}

void PollCore::watch(rm::Client& client) {
    clients_.push_back(&client);
    if (!client.wake_fds().empty()) add_wakeup(epoll_, client.wake_fds()[id_]);
    if (rm::Poller* const poller = client.backend().poller(); poller != nullptr && poller->core == id_) {
        poller->serve(&client);
        pollers_.push_back(poller);
        add_wakeup(epoll_, poller->wakeup_fd(), poller);
    }
}

void PollCore::unwatch(rm::Client& client) {
    std::erase(clients_, &client);
    if (!client.wake_fds().empty()) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, client.wake_fds()[id_], nullptr);
    if (rm::Poller* const poller = client.backend().poller(); std::erase(pollers_, poller) != 0) {
        poller->serve(nullptr);
        epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, poller->wakeup_fd(), nullptr);
    }
}

void PollCore::add_to(Census& census) const {
    for (const rm::Client* const client : clients_) {
        census.clients[client->id()].device = &client->device();
        client->qps.each([&](const rm::Qp& qp) {
            if (qp.core != id_) return;
            census.qps.push_back({client->id(), qp.number, qp.type, qp.state(), id_, qp.attributes.address.dgid,
                                  qp.attributes.dest_qpn, qp.totals});
        });
    }
}

void PollCore::run(IdlePolicy policy) {
    rte_rcu_qsbr_thread_register(fabric_.rcu, id_);
    rte_rcu_qsbr_thread_online(fabric_.rcu, id_);
    Time last_work = Clock::now();
    for (bool worked = false; !stopping_.load(std::memory_order_relaxed);) {
        const Time now = Clock::now();
        if (worked) busy_nanoseconds_ += (now - last_work).count();
        worked = turn(now);
        rte_rcu_qsbr_quiescent(fabric_.rcu, id_);
        if (worked) {
            last_work = engine_.now();
        } else if (forwarder_.is_held_up()) {
            // The core that holds us up may be waiting for this CPU.
            std::this_thread::yield();
        } else if (!engine_.has_work() && !is_mid_scan_ &&
                   policy.should_sleep(engine_.now(), last_work, forwarder_.last_stream())) {
            sleep(engine_.now() - last_work);
        }
    }
    rte_rcu_qsbr_thread_offline(fabric_.rcu, id_);
}

bool PollCore::turn(Time now) {
    // A call is taken first and run last. By then the ACKs are out for all that its sender can have seen complete,
    // so destroying a QP does not strand its peer.
    Call* call = nullptr;
    calls_.pop({&call, 1});

    engine_.begin_turn(now);
    bool worked = answer_doorbells();
    worked |= forwarder_.turn();
    engine_.end_turn();
    if (!pollers_.empty()) worked |= run_pollers();

    if (call == nullptr) return worked;
    call->work();
    engine_.publisher.publish();
    call->done.release();
    // The call may have given the core its first ring to scan.
    is_mid_scan_ = true;
    return worked;
}

bool PollCore::answer_doorbells() {
    bool any = false;
    scans_ = is_mid_scan_ = false;
    for (rm::Client* const client : clients_) {
        if (rm::RingScan& scan = client->scan(id_); !scan.empty()) {
            scans_ = true;
            is_mid_scan_ |= scan.step(engine_.now());
        }
        if (!client->doorbells(id_).rung()) continue;
        client->answer_doorbells(id_);
        any = true;
    }
    return any;
}

bool PollCore::run_pollers() {
    constexpr std::chrono::microseconds look_interval{50};
    if (engine_.now() >= next_look_) {
        wait_for_wakeup(engine_.now());
        next_look_ = Clock::now() + look_interval;
    }
    bool any = false;
    for (rm::Poller* const poller : pollers_) any |= poller->poll(engine_.now());
    return any;
}

void PollCore::wait_for_wakeup(Time deadline) {
    std::array<epoll_event, 16> events{};
    const int count = wait_for_events(epoll_, events, deadline);
    for (const epoll_event& event : std::span{events}.first(std::max(count, 0))) {
        if (event.data.ptr != nullptr) static_cast<rm::Poller*>(event.data.ptr)->notice();
    }
}

bool PollCore::is_wanted() const {
    return stopping_ || !calls_.empty() || forwarder_.has_mail() ||
           std::ranges::any_of(clients_, [this](const rm::Client* client) { return client->doorbells(id_).rung(); });
}

void PollCore::sleep(Duration idle_for) {
    if (!std::ranges::all_of(pollers_, &rm::Poller::rest)) return;
    const auto show_asleep = [this](bool asleep) {
        mailbox_.asleep.store(asleep);
        for (const rm::Client* const client : clients_) client->doorbells(id_).set_asleep(asleep);
    };
    // Whoever adds work does so and then looks at a flag; we set the flags and then look for work.
    show_asleep(true);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!is_wanted()) {
        const Time next_look = scans_ || forwarder_.must_poll() ? engine_.now() + nap_after(idle_for) : never;
        const Time deadline = std::min({engine_.deadline(), forwarder_.deadline(), next_look});
        rte_rcu_qsbr_thread_offline(fabric_.rcu, id_);
        wait_for_wakeup(deadline);
        rte_rcu_qsbr_thread_online(fabric_.rcu, id_);
    }
    show_asleep(false);
}

}  // namespace pvroce::pmd
