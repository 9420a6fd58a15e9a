// A CQ as the library keeps it. The daemon's entries come through the shared ring. Those of the library path never
// leave this process: they wait in a private list, which always comes before the ring. A poll also does the work of
// the senders and receivers that use the CQ.
#pragma once

#include <vector>

#include "client/forks.hpp"
#include "emu/abi/driver_ring.hpp"
#include "emu/abi/host/doorbell.hpp"
#include "emu/queue/cqe.hpp"

namespace pvroce::client::direct {

class Receiver;
class Sender;

// The caller holds `lock`, but for remove().
class CompletionQueue {
public:
    // Calls `take` with up to `most` entries, and with whether each is the daemon's.
    template <class Take>
    u32 poll(u32 most, Take take) {
        u32 count = 0;
        if (may_sleep_.load(std::memory_order_relaxed) && armed() == 0) may_sleep_ = false;
        if (listed_in_ == fork_generation) {
            progress(most);
            for (; count < most && first_kept_ != kept_.size(); ++count) take(kept_[first_kept_++], false);
            if (count != 0) forget_polled();
        }
        const u32 start = ring.head;
        for (; count < most && ring.has_entry(); ++count) take(load<abi::Cqe>(ring.slot(ring.head++)), true);
        if (ring.head != start) ring.publish_head();
        return count;
    }

    void request_notification(bool solicited_only);
    // Drops a QP's unpolled entries, so that none is taken for those of the handle's next QP.
    void discard_entries_of(u32 qp_handle);
    // The unpolled entries that are not in the ring.
    [[nodiscard]] u32 kept() const { return static_cast<u32>(kept_.size() - first_kept_); }
    // After `ring` and `arm` have changed.
    void show_kept() const { abi::kept_entries(*arm).store(kept(), std::memory_order_relaxed); }

    // Whether the library may add an entry. If not, the daemon has to, because an event or an overrun is due.
    [[nodiscard]] bool takes(bool solicited) {
        return (armed() & (abi::cq_arm::any | (solicited ? abi::cq_arm::solicited : 0))) == 0 &&
               kept() + (ring.refresh_tail() - ring.head) < ring.depth();
    }
    void add(const abi::Cqe& entry) {
        if (ring.head != ring.tail) keep_ring();
        kept_.push_back(entry);
        if (has_timestamps) queue::add_timestamp(writable_bytes_of(kept_.back()).data());
        show_kept();
    }
    [[nodiscard]] u32 armed() const { return arm->load(std::memory_order_relaxed); }
    // Whether the program may be waiting for the event of any completion. It needs no lock.
    [[nodiscard]] bool may_sleep() const { return may_sleep_.load(); }

    // From now on each poll gives it a turn.
    void list(Sender& sender);
    void list(Receiver& receiver);
    void remove(Sender& sender);
    void remove(Receiver& receiver);
    // For when the daemon has gone.
    void remove_all();
    // For a forked child that is about to destroy it. A thread of the parent may have been changing the lists.
    void disown();

    // Never held while the program's own code runs, so any verb may be called between ibv_start_poll() and
    // ibv_end_poll().
    QueueLock lock;
    abi::DriverRing ring;
    abi::SharedWord* arm = nullptr;
    bool has_channel = false;
    bool has_timestamps = false;

private:
    void progress(u32 most);
    void unlist_idle();
    void keep_ring();
    void forget_polled();

    // The fork generation in which the library path was last used. A child leaves the lists alone.
    u32 listed_in_ = 0;
    u32 polls_ = 0;
    std::atomic<bool> may_sleep_{false};
    std::vector<Sender*> senders_;
    std::vector<Receiver*> receivers_;
    // The receiver that has the first turn, so that a busy one cannot shut the others out.
    std::size_t first_receiver_ = 0;
    Time next_sweep_;
    std::vector<abi::Cqe> kept_;
    std::size_t first_kept_ = 0;
};

}  // namespace pvroce::client::direct
