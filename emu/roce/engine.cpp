#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

// More than this many are freed, so that a burst of busy QPs does not keep its memory for ever.
constexpr std::size_t most_spare_flights = 256;

// The entries are not published yet, so no client has seen them succeed.
void spoil_completions(rm::Cq& cq, u32 from) {
    for (; from != cq.ring.tail; ++from) {
        auto entry = load_once<abi::Cqe>(cq.ring.slot(from));
        if (entry.status != PVRDMA_WC_SUCCESS) continue;
        entry.status = PVRDMA_WC_LOC_PROT_ERR;
        entry.vendor_err = raw(Cause::memory_fault);
        store(cq.ring.slot(from), entry);
        cq.staged |= abi::cq_arm::solicited;
    }
}

// Counts once for each visit to a QP, not for each frame.
class SentCounter {
public:
    explicit SentCounter(const Outbox& outbox)
        : outbox_{outbox}, packets_{outbox.size()}, bytes_{outbox.sealed_bytes()} {}

    void count_for(QueuePair& sender) {
        if (!rm::counting || outbox_.size() == packets_) return;
        const u32 packets = outbox_.size() - packets_;
        const u32 bytes = outbox_.sealed_bytes() - bytes_;
        packets_ += packets;
        bytes_ += bytes;
        rm::Traffic& traffic = sender.traffic();
        traffic.tx_packets += packets;
        traffic.tx_bytes += bytes;
        sender.totals.tx_packets += packets;
        sender.totals.tx_bytes += bytes;
    }

private:
    const Outbox& outbox_;
    u32 packets_;
    u32 bytes_;
};

}  // namespace

void Engine::receive(QueuePair& qp, ConstBytes frame, const wire::KnownIcrc& known) {
    wire::Packet& packet = packet_;
    if (const Cause cause = wire::parse(frame, packet, known); cause != Cause::none) return qp.report({cause});
    if (run_.qp != &qp || kept_count_ == kept_.size()) {
        end_receiving();
        run_ = {&qp, qp.responder.expected(), qp.send_cq->ring.tail, qp.recv_cq->ring.tail};
    }
    if (rm::counting) {
        ++run_.packets;
        run_.bytes += frame.size();
    }
    if (!qp.responder.receive_single(*this, packet, run_.recent)) qp.receive(packet);
}

[[gnu::flatten]] void Engine::receive(QueuePair& qp, std::span<const Outbox::Frame> frames) {
    while (!frames.empty()) {
        const wire::IcrcBatch batch{frames, Outbox::covered};
        if (batch.size() == 0) receive(qp, frames[0].draft.bytes());
        for (u32 index = 0; index < batch.size(); ++index) receive(qp, frames[index].draft.bytes(), batch[index]);
        frames = frames.subspan(std::max(batch.size(), 1U));
    }
}

[[gnu::noinline]] void Engine::end_receiving() {
    QueuePair* const qp = std::exchange(run_.qp, nullptr);
    if (rm::counting && qp != nullptr) {
        rm::Traffic& traffic = qp->traffic();
        traffic.rx_packets += run_.packets;
        traffic.rx_bytes += run_.bytes;
        qp->totals.rx_packets += run_.packets;
        qp->totals.rx_bytes += run_.bytes;
    }
    const bool copied = copier.finish();
    kept_count_ = 0;
    if (copied || qp == nullptr) return;
    spoil_completions(*qp->send_cq, run_.send_cq_tail);
    spoil_completions(*qp->recv_cq, run_.recv_cq_tail);
    if (qp->type == abi::QpType::rc && qp->responder.expected() != run_.expected) {
        qp->responder.retract(run_.expected);
    } else {
        qp->fail({Cause::memory_fault});
    }
}

void Engine::end_turn() {
    while (!timers_.empty() && timers_.begin()->first <= now_) {
        QueuePair& qp = pop_timer();
        qp.expire();
        arm(qp);
    }
    publisher.publish();
}

Time Engine::deadline() {
    // Sleeping until a timer that has been put off would cost a wake-up for nothing.
    while (!timers_.empty() && timers_.begin()->first != timers_.begin()->second->deadline()) arm(pop_timer());
    return timers_.empty() ? never : timers_.begin()->first;
}

QueuePair& Engine::pop_timer() {
    QueuePair& qp = *timers_.begin()->second;
    qp.spare_timer = timers_.extract(timers_.begin());
    return qp;
}

void Engine::transmit(Outbox& outbox) {
    SentCounter sent{outbox};
    while (!answering_.empty() && outbox.room() > tunables::burst) {
        QueuePair& qp = answering_.pop();
        qp.answer(outbox);
        sent.count_for(qp);
        if (qp.responder.has_output()) schedule(qp);
    }

    // A QP that has filled its quantum goes round again while the burst has room. The count of visits bounds a
    // turn whose QPs send nothing.
    const u32 limit = outbox.size() + std::min(outbox.room(), tunables::burst);
    u32 owed = runnable_.size();
    for (u32 visits = 0; owed != 0 && !runnable_.empty() && outbox.size() < limit && visits < Outbox::capacity;
         ++visits) {
        QueuePair& qp = runnable_.pop();
        const u32 mark = outbox.size();
        // A QP that is alone takes the whole burst, which halves the system calls for copied memory.
        const u32 share = runnable_.empty() ? tunables::burst : tunables::quantum;
        if (uplink_full_ && qp.uses_uplink) {
            held_.push(qp);
        } else if (qp.visit(outbox, std::min(limit - mark, share))) {
            schedule(qp);
        }
        sent.count_for(qp);
        if (outbox.size() - mark < share) --owed;
    }
}

void Engine::set_uplink_full(bool full) {
    uplink_full_ = full;
    while (!full && !held_.empty()) schedule(held_.pop());
}

void Engine::move_timer(QueuePair& qp, Time due) {
    if (!qp.spare_timer) qp.spare_timer = timers_.extract(qp.timer);
    qp.spare_timer.key() = due;
    qp.timer = timers_.insert(std::move(qp.spare_timer));
}

void Engine::forget(QueuePair& qp) {
    runnable_.remove(qp);
    held_.remove(qp);
    answering_.remove(qp);
    if (!qp.spare_timer) qp.spare_timer = timers_.extract(qp.timer);
}

std::unique_ptr<Flight> Engine::take_flight(u32 first_index) {
    if (spare_flights_.empty()) spare_flights_.push_back(std::make_unique_for_overwrite<Flight>());
    std::unique_ptr<Flight> flight = std::move(spare_flights_.back());
    spare_flights_.pop_back();
    flight->base = first_index;
    flight->reading.index.reset();
    return flight;
}

void Engine::give_back(std::unique_ptr<Flight> flight) {
    if (spare_flights_.size() < most_spare_flights) spare_flights_.push_back(std::move(flight));
}

ConstBytes Engine::keep_for_burst(u64 value) { return bytes_of(kept_[kept_count_++] = value); }

}  // namespace pvroce::roce
