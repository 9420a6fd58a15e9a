// One poll-mode core: its loop, and the rings by which other threads reach it.
#pragma once

#include <rte_mbuf.h>
#include <rte_rcu_qsbr.h>

#include <semaphore>
#include <thread>

#include "emu/roce/engine.hpp"
#include "pmd/eal.hpp"
#include "pmd/idle_policy.hpp"
#include "pmd/ring.hpp"
#include "pmd/switch.hpp"

namespace pvroce::pmd {

class PollCore;

// What the cores share.
struct Fabric {
    rte_mempool* pool = nullptr;
    rte_rcu_qsbr* rcu = nullptr;
    const Switch* roce_switch = nullptr;
    std::vector<std::unique_ptr<PollCore>> cores;
};

class PollCore {
public:
    static constexpr unsigned inbox_size = 256;

    PollCore(const Fabric& fabric, u32 id, Fd epoll, Fd wakeup);

    void start(const Pinning& pinning, Idle idle);
    void stop();

    // For other threads.
    void call(const std::function<void()>& work);
    void wake();

    // For work that call() runs.
    void watch(rm::Client& client);
    void unwatch(rm::Client& client);

    roce::Engine& engine() { return engine_; }

private:
    struct Call {
        const std::function<void()>& work;
        std::binary_semaphore done{0};
    };

    struct Delivery {
        rte_mbuf* buffer;
        u32 station;
        Qpn qpn;
    };

    void run(IdlePolicy policy);
    bool turn();
    bool answer_doorbells();
    bool receive_from_other_cores();
    bool transmit();
    bool deliver(const Switch::Station& station, Qpn qpn, rte_mbuf* buffer, ConstBytes frame);
    bool hand_over();
    bool replace_buffers();
    [[nodiscard]] bool is_wanted() const;
    void sleep();

    const Fabric& fabric_;
    const u32 id_;
    roce::Engine engine_;
    roce::Outbox outbox_;
    // The outbox's buffers. Those of frames that stay on this core are used again at once, while they are in cache.
    std::array<rte_mbuf*, roce::Outbox::capacity> buffers_{};
    std::array<u8*, roce::Outbox::capacity> frames_{};
    bool buffers_missing_ = true;
    // Frames for other cores. While any wait here, this core sends nothing more.
    std::vector<std::vector<Delivery>> outbound_;
    bool has_outbound_ = false;
    std::vector<rm::Client*> clients_;

    Ring<Call*> calls_{64};
    Ring<Delivery> inbox_{inbox_size};
    Fd epoll_;
    Fd wakeup_;
    alignas(64) std::atomic<bool> asleep_{false};
    std::atomic<bool> stopping_{false};
    std::thread thread_;
};

}  // namespace pvroce::pmd
