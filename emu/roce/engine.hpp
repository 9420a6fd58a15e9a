// The transport on one core. It takes packets and the time, and gives packets, completions and its next deadline.
//
// A turn begins with begin_turn() and ends with end_turn(). Between them come transmit(), and bursts of receive().
#pragma once

#include "emu/mem/copier.hpp"
#include "emu/rm/publisher.hpp"
#include "emu/roce/fair_queue.hpp"

namespace pvroce::roce {

class Engine {
public:
    void begin_turn(Time now) { now_ = now; }

    // `qp` belongs to this core. The frame stays put until end_receiving().
    void receive(QueuePair& qp, ConstBytes frame, const wire::KnownIcrc& known = {});
    void receive(QueuePair& qp, std::span<const Outbox::Frame> frames);
    void end_receiving();
    void transmit(Outbox& outbox);
    // Timers come last, so that an ACK that was waiting always counts. Then completions are published.
    void end_turn();

    // While the uplink's queue is full, the QPs that send through it wait, and the others carry on.
    void set_uplink_full(bool full);
    [[nodiscard]] bool is_holding() const { return !held_.empty(); }

    [[nodiscard]] bool has_work() const { return !runnable_.empty() || !answering_.empty(); }
    [[nodiscard]] Time deadline();

    // The rest serves QPs.
    [[nodiscard]] Time now() const { return now_; }
    void schedule(QueuePair& qp) { runnable_.push(qp); }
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

    // The device of this daemon that has a MAC, or null. It is never asked for a packet.
    std::function<const Adapter*(const Mac&)> find_adapter = [](const Mac&) { return nullptr; };
    mem::Copier copier;
    rm::Publisher publisher;
    // Set only while a fault spoils completions.
    rm::Injector* injector = nullptr;

private:
    // Consecutive packets for one QP, whose copies may share a system call.
    struct Run {
        QueuePair* qp = nullptr;
        Psn expected;
        u32 send_cq_tail = 0;
        u32 recv_cq_tail = 0;
        u32 packets = 0;
        u32 bytes = 0;
        rm::KeyTable::Recent recent;
    };

    QueuePair& pop_timer();
    void move_timer(QueuePair& qp, Time due);

    Time now_;
    Run run_;
    // Kept, because clearing it would take as long as parsing.
    wire::Packet packet_;
    FairQueue runnable_;
    bool uplink_full_ = false;
    IntrusiveQueue<QueuePair, &QueuePair::hold_link> held_;
    IntrusiveQueue<QueuePair, &QueuePair::answer_link> answering_;
    Timers timers_;
    std::vector<std::unique_ptr<Flight>> spare_flights_;
    std::array<u64, tunables::burst> kept_{};
    u32 kept_count_ = 0;
};

}  // namespace pvroce::roce
