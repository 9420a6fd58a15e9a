#include "pmd/poll_core.hpp"

#include <sys/epoll.h>
#include <sys/prctl.h>

namespace pvroce::pmd {
namespace {

// Edge-triggered, so that a wake-up costs no read.
void add_wakeup(const Fd& epoll, int fd) {
    epoll_event event{EPOLLIN | EPOLLET, {}};
    epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event);
}

void wait_for_wakeup(const Fd& epoll, Time deadline) {
    std::array<epoll_event, 16> events{};
    if (deadline == never) {
        epoll_wait(epoll.get(), events.data(), events.size(), -1);
        return;
    }
    const Duration wait = std::max(deadline - Clock::now(), Duration{0});
    const timespec timeout{wait.count() / std::nano::den, wait.count() % std::nano::den};
    // Kernels before 5.11, and some sandboxes, offer only milliseconds.
    if (epoll_pwait2(epoll.get(), events.data(), events.size(), &timeout, nullptr) < 0 && errno != EINTR) {
        epoll_wait(epoll.get(), events.data(), events.size(),
                   static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(wait).count()));
    }
}

}  // namespace

PollCore::PollCore(const Fabric& fabric, u32 id, Fd epoll, Fd wakeup)
    : fabric_{fabric}, id_{id}, epoll_{std::move(epoll)}, wakeup_{std::move(wakeup)} {
    add_wakeup(epoll_, wakeup_.get());
}

void PollCore::start(const Pinning& pinning, Idle idle) {
    outbound_.resize(fabric_.cores.size());
    for (auto& deliveries : outbound_) deliveries.reserve(roce::Outbox::capacity);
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
    wake();
    if (thread_.joinable()) thread_.join();
}

void PollCore::call(const std::function<void()>& work) {
    Call call{work};
    Call* const pointer = &call;
    while (calls_.push({&pointer, 1}) == 0) std::this_thread::yield();
    wake();
    call.done.acquire();
}

void PollCore::wake() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (asleep_.load() && asleep_.exchange(false)) eventfd_write(wakeup_.get(), 1);
}

void PollCore::watch(rm::Client& client) {
    clients_.push_back(&client);
    if (!client.wake_fds().empty()) add_wakeup(epoll_, client.wake_fds()[id_]);
}

void PollCore::unwatch(rm::Client& client) {
    std::erase(clients_, &client);
    if (!client.wake_fds().empty()) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, client.wake_fds()[id_], nullptr);
}

void PollCore::run(IdlePolicy policy) {
    rte_rcu_qsbr_thread_register(fabric_.rcu, id_);
    rte_rcu_qsbr_thread_online(fabric_.rcu, id_);
    Time last_work = Clock::now();
    while (!stopping_.load(std::memory_order_relaxed)) {
        const bool worked = turn();
        rte_rcu_qsbr_quiescent(fabric_.rcu, id_);
        if (worked) {
            last_work = engine_.now();
        } else if (has_outbound_ || buffers_missing_) {
            // The core that holds us up may be waiting for this CPU.
            std::this_thread::yield();
        } else if (!engine_.has_work() && policy.should_sleep(engine_.now(), last_work)) {
            sleep();
        }
    }
    rte_rcu_qsbr_thread_offline(fabric_.rcu, id_);
}

bool PollCore::turn() {
    // A call is taken first and run last. By then the ACKs are out for all that its sender can have seen complete,
    // so destroying a QP does not strand its peer.
    Call* call = nullptr;
    calls_.pop({&call, 1});

    engine_.begin_turn(Clock::now());
    bool worked = answer_doorbells();
    if (has_outbound_) worked |= hand_over();
    worked |= receive_from_other_cores();
    if (!has_outbound_ && replace_buffers() && engine_.has_work()) worked |= transmit();
    engine_.end_turn();

    if (call == nullptr) return worked;
    call->work();
    engine_.publisher.publish();
    call->done.release();
    return worked;
}

bool PollCore::answer_doorbells() {
    bool any = false;
    for (const rm::Client* const client : clients_) {
        if (!client->doorbells(id_).rung()) continue;
        client->answer_doorbells(id_);
        any = true;
    }
    return any;
}

bool PollCore::receive_from_other_cores() {
    if (inbox_.empty()) return false;
    std::array<Delivery, roce::tunables::burst> burst;
    const std::span deliveries{burst.data(), inbox_.pop(burst)};
    for (const auto& [buffer, station_id, qpn] : deliveries) {
        const ConstBytes frame{rte_pktmbuf_mtod(buffer, const u8*), buffer->data_len};
        if (const Switch::Station* const station = fabric_.roce_switch->find(station_id))
            deliver(*station, qpn, buffer, frame);
    }
    engine_.end_receiving();
    for (const Delivery& delivery : deliveries) rte_pktmbuf_free(delivery.buffer);
    return true;
}

bool PollCore::transmit() {
    outbox_.reset(frames_);
    engine_.transmit(outbox_);
    for (u32 index = 0; const auto& [draft, sender] : outbox_.frames()) {
        rte_mbuf*& buffer = buffers_[index++];
        const ConstBytes frame{draft.frame, draft.size};
        bool shared = false;
        const bool routed = fabric_.roce_switch->route(
            sender->adapter, frame,
            [&](const Switch::Station& station, Qpn qpn) { shared |= !deliver(station, qpn, buffer, frame); });
        if (!routed) sender->report({Cause::no_route});
        if (!shared) continue;
        // The other cores hold it now, and are not told of it until this core has finished reading it.
        rte_pktmbuf_free(std::exchange(buffer, nullptr));
        buffers_missing_ = true;
    }
    engine_.end_receiving();
    if (has_outbound_) hand_over();
    return outbox_.size() != 0;
}

// Returns false if the frame has to go to another core, which then holds a reference to the buffer.
bool PollCore::deliver(const Switch::Station& station, Qpn qpn, rte_mbuf* buffer, ConstBytes frame) {
    roce::QueuePair* const qp = station.adapter->find(qpn);
    if (qp == nullptr) {
        station.adapter->device.counters.count(Cause::unknown_qp);
        return true;
    }
    const u32 owner = qp->core.load(std::memory_order_acquire);
    if (owner == id_) {
        engine_.receive(*qp, frame);
        return true;
    }
    buffer->data_len = static_cast<u16>(frame.size());
    rte_mbuf_refcnt_update(buffer, 1);
    outbound_[owner].push_back({buffer, station.id, qpn});
    has_outbound_ = true;
    return false;
}

bool PollCore::hand_over() {
    bool moved = false;
    has_outbound_ = false;
    for (u32 core = 0; core < outbound_.size(); ++core) {
        std::vector<Delivery>& waiting = outbound_[core];
        if (waiting.empty()) continue;
        const unsigned count = fabric_.cores[core]->inbox_.push(waiting);
        fabric_.cores[core]->wake();
        waiting.erase(waiting.begin(), waiting.begin() + count);
        moved |= count != 0;
        has_outbound_ |= !waiting.empty();
    }
    return moved;
}

bool PollCore::replace_buffers() {
    if (!buffers_missing_) return true;
    for (u32 index = 0; index < buffers_.size(); ++index) {
        if (buffers_[index] == nullptr) buffers_[index] = rte_pktmbuf_alloc(fabric_.pool);
        if (buffers_[index] == nullptr) return false;
        frames_[index] = rte_pktmbuf_mtod(buffers_[index], u8*);
    }
    buffers_missing_ = false;
    return true;
}

bool PollCore::is_wanted() const {
    return stopping_ || !calls_.empty() || !inbox_.empty() ||
           std::ranges::any_of(clients_, [this](const rm::Client* client) { return client->doorbells(id_).rung(); });
}

void PollCore::sleep() {
    const auto show_asleep = [this](bool asleep) {
        asleep_.store(asleep);
        for (const rm::Client* const client : clients_) client->doorbells(id_).set_asleep(asleep);
    };
    // Whoever adds work does so and then looks at a flag; we set the flags and then look for work.
    show_asleep(true);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!is_wanted()) {
        rte_rcu_qsbr_thread_offline(fabric_.rcu, id_);
        wait_for_wakeup(epoll_, engine_.deadline());
        rte_rcu_qsbr_thread_online(fabric_.rcu, id_);
    }
    show_asleep(false);
}

}  // namespace pvroce::pmd
