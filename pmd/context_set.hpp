// The contexts that have QPs on one core. The core polls the doorbells of the busy ones. Once there are more than a
// few, it parks the idle ones: to them it looks asleep, so their next doorbell comes with a wake-up that names them.
#pragma once

#include <map>
#include <set>

#include "emu/base/spin_lock.hpp"
#include "emu/rm/context.hpp"
#include "pmd/stats_snapshot.hpp"

namespace pvroce::pmd {

// Only its core may use it, but for announce().
class ContextSet {
public:
    // Polling so few costs less than the system calls that parking brings.
    static constexpr std::size_t always_polled = 16;

    explicit ContextSet(u32 core) : core_{core} {}

    void add(rm::Context& context);
    void remove(const rm::Context& context);
    // Polls the context with this serial again, if it is parked.
    void resume(u32 serial, Time now);
    // The same from another thread, which then wakes the core.
    void announce(u32 serial);

    // Returns whether any had rung. It also takes a step of each ring scan.
    bool answer_doorbells(Time now);
    [[nodiscard]] bool has_rung() const;
    void set_asleep(bool asleep) const;

    [[nodiscard]] std::size_t polled() const { return polled_.size(); }
    [[nodiscard]] bool has_parked() const { return polled_.size() != all_.size(); }
    // Of the last call of answer_doorbells(): whether any rings are scanned, and whether a pass is unfinished.
    [[nodiscard]] bool scans() const { return scans_; }
    [[nodiscard]] bool is_mid_scan() const { return is_mid_scan_; }

    // Where a snapshot has got to.
    struct Cursor {
        u32 serial = 0;
        u32 handle = 0;
    };
    static constexpr u32 snapshot_step = 1024;
    // Adds at most `snapshot_step` QPs, and returns whether there may be more.
    bool add_to(std::vector<StatsSnapshot::Qp>& qps, Cursor& cursor) const;

private:
    struct Entry {
        rm::Context* context;
        bool is_polled = true;
        Time last_rung;
    };

    void take_announcements(Time now);
    bool park(Entry& entry) const;

    u32 core_;
    // By serial.
    std::map<u32, Entry> all_;
    std::vector<Entry*> polled_;
    bool scans_ = false;
    bool is_mid_scan_ = false;

    std::atomic<bool> has_announced_{false};
    SpinLock announced_lock_;
    std::set<u32> announced_;
};

}  // namespace pvroce::pmd
