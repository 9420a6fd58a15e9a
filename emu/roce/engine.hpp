// The transport on one core. It takes packets and the time, and gives packets, completions and its next deadline.
//
// A turn begins with begin_turn() and ends with end_turn(). Between them come transmit(), and bursts of receive().
#pragma once

#include <map>

#include "emu/mem/copier.hpp"
#include "emu/queue/completion_writer.hpp"
#include "emu/roce/fair_queue.hpp"

namespace pvroce::roce {

// Whether a QP's silence is the daemon's own doing: its packets, or their answers, are still in one of our queues.
// With `asked`, another core will say, through QueuePair::on_backlog_report().
enum class Backlog : u8 { none, waiting, asked };

class Engine {
public:
    void begin_turn(Time now) { now_ = now; }

    // `qp` belongs to this core. The frame stays put until end_receiving().
    void receive(QueuePair& qp, ConstBytes frame, const wire::KnownIcrc& known = {});
    void receive(QueuePair& qp, std::span<const TxBatch::Frame> frames);
    void end_receiving();
    void transmit(TxBatch& batch);
    // Timers come last, so that an ACK that was waiting always counts. Then completions are published.
    void end_turn();

    // While an egress is full, the QPs that send through it wait, and the others carry on. There is a bit for each.
    void set_full_egresses(u64 full) { full_ = full; }
    [[nodiscard]] bool is_holding() const { return has_held(~u64{0}); }
    [[nodiscard]] bool has_work() const { return !runnable_.empty() || !answering_.empty() || has_held(~full_); }
    [[nodiscard]] Time deadline();

    // The rest serves QPs.
    [[nodiscard]] Time now() const { return now_; }
    void schedule(QueuePair& qp) { runnable_.push(qp); }
    // Also ends a wait for an egress, for work that sends nothing.
    void schedule_flush(QueuePair& qp) {
        FairQueue::remove(qp);
        schedule(qp);
    }
    void schedule_answer(QueuePair& qp) { answering_.push(qp); }
    // A timer that only moves later stays where it is, and is put right when it fires.
    void arm(QueuePair& qp) {
        const Time due = qp.deadline();
        if (due < (qp.spare_timer ? never : qp.timer->first)) move_timer(qp, due);
    }
    void forget(QueuePair& qp);
    std::unique_ptr<Flight> take_flight(u32 first_index);
    void give_back(std::unique_ptr<Flight> flight);
    ConstBytes keep_for_burst(u64 value);
    // Comes before each received payload is copied.
    void note_checkpoint(const QueuePair& qp, Target target);

    // The device of this daemon that has a MAC, or null. It is never asked for a packet.
    std::function<const Adapter*(const Mac&)> find_adapter = [](const Mac&) { return nullptr; };
    // Without `may_ask`, it gives `none` where it would have to ask another core.
    std::function<Backlog(QueuePair&, bool may_ask)> find_backlog = [](QueuePair&, bool) { return Backlog::none; };
    // The simulator clears this, to check that the general code alone gives the same results.
    bool uses_fast_paths = true;
    mem::Copier copier;
    queue::CompletionWriter completions;
    // Set only while a fault spoils completions.
    diag::Injector* injector = nullptr;

private:
    // Consecutive packets for one QP, whose copies may share a system call.
    struct Run {
        QueuePair* qp = nullptr;
        u32 checkpoints = 0;
        u32 packets = 0;
        u32 bytes = 0;
        queue::KeyTable::Recent recent;
    };

    void serve(FairQueue& queue, TxBatch& batch, u32 budget);
    // Returns whether the QP has to wait for its egress, and if so queues it there.
    bool hold(QueuePair& qp);
    [[nodiscard]] bool has_held(u64 egresses) const {
        return std::ranges::any_of(held_, [egresses](const auto& entry) {
            return (egresses & egress::bit(entry.first)) != 0 && !entry.second.empty();
        });
    }
    QueuePair& pop_timer();
    void move_timer(QueuePair& qp, Time due);

    Time now_;
    Run run_;
    // Kept, because clearing it would take as long as parsing.
    wire::Packet packet_;
    FairQueue runnable_;
    u64 full_ = 0;
    // By the egress that they wait for.
    std::map<u32, FairQueue> held_;
    IntrusiveQueue<QueuePair, &QueuePair::answer_link> answering_;
    Timers timers_;
    std::vector<std::unique_ptr<Flight>> spare_flights_;
    std::array<u64, tunables::burst> kept_{};
    u32 kept_count_ = 0;
    std::array<Checkpoint, tunables::burst> checkpoints_{};
};

}  // namespace pvroce::roce
