// One poll-mode core: its loop, its sleep, and the calls that other threads make on it.
#pragma once

#include <semaphore>
#include <thread>

#include "pmd/census.hpp"
#include "pmd/eal.hpp"
#include "pmd/forwarder.hpp"
#include "pmd/idle_policy.hpp"

namespace pvroce::pmd {

class PollCore {
public:
    PollCore(Fabric& fabric, u32 id, Fd epoll);

    void start(const Pinning& pinning, Idle idle);
    void stop();

    // For other threads.
    void call(const std::function<void()>& work);

    [[nodiscard]] Duration busy_time() const { return Duration{busy_nanoseconds_.value()}; }

    // For work that call() runs.
    void watch(rm::Client& client);
    void unwatch(rm::Client& client);
    void add_to(Census& census) const;

    roce::Engine& engine() { return engine_; }

private:
    struct Call {
        const std::function<void()>& work;
        std::binary_semaphore done{0};
    };

    void run(IdlePolicy policy);
    bool turn(Time now);
    bool answer_doorbells();
    bool run_pollers();
    void wait_for_wakeup(Time deadline);
    [[nodiscard]] bool is_wanted() const;
    void sleep(Duration idle_for);

    const Fabric& fabric_;
    const u32 id_;
    Mailbox& mailbox_;
    roce::Engine engine_;
    Forwarder forwarder_;
    std::vector<rm::Client*> clients_;
    std::vector<rm::Poller*> pollers_;
    // When a core that stays awake next looks whether a poller's descriptor is ready.
    Time next_look_;
    // Of the last turn: whether any client's rings are scanned, and whether a pass over them is unfinished.
    bool scans_ = false;
    bool is_mid_scan_ = false;
    Ring<Call*> calls_{64};
    rm::Counter busy_nanoseconds_;
    Fd epoll_;
    std::atomic<bool> stopping_{false};
    std::thread thread_;
};

}  // namespace pvroce::pmd
