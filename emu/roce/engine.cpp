#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

// More than this many are freed, so that a burst of busy QPs does not keep its memory for ever.
constexpr std::size_t most_spare_flights = 256;

// Counts what a visit to a QP has added since `packets` and `bytes`. A QP whose GID has gone sends nothing.
void finish_visit(QueuePair& sender, TxBatch& batch, u32 packets, u32 bytes) {
    if (batch.size() == packets) return;
    if (!sender.has_its_gid()) return batch.truncate(packets);
    if (!diag::counting) return;
    packets = batch.size() - packets;
    bytes = batch.sealed_bytes() - bytes;
    diag::Traffic& traffic = sender.traffic();
    traffic.tx_packets += packets;
    traffic.tx_bytes += bytes;
    sender.totals.tx_packets += packets;
    sender.totals.tx_bytes += bytes;
}

}  // namespace

void Engine::receive(QueuePair& qp, ConstBytes frame, const wire::KnownIcrc& known) {
    wire::Packet& packet = packet_;
    if (const Cause cause = wire::parse(frame, packet, known); cause != Cause::none) return qp.report({cause});
    if (run_.qp != &qp || kept_count_ == kept_.size() || run_.checkpoints == checkpoints_.size() ||
        copier.has_failed()) {
        end_receiving();
        run_ = {&qp};
    }
    if (diag::counting) {
        ++run_.packets;
        run_.bytes += frame.size();
    }
    if (!uses_fast_paths || !qp.responder.receive_single(*this, packet, run_.recent)) qp.receive(packet);
}

[[gnu::flatten]] void Engine::receive(QueuePair& qp, std::span<const TxBatch::Frame> frames) {
    while (!frames.empty()) {
        const wire::IcrcBatch batch{frames, TxBatch::covered};
        if (batch.size() == 0) receive(qp, frames[0].descriptor.bytes());
        for (u32 index = 0; index < batch.size(); ++index) receive(qp, frames[index].descriptor.bytes(), batch[index]);
        frames = frames.subspan(std::max(batch.size(), 1U));
    }
}

[[gnu::noinline]] void Engine::end_receiving() {
    QueuePair* const qp = std::exchange(run_.qp, nullptr);
    if (diag::counting && qp != nullptr) {
        diag::Traffic& traffic = qp->traffic();
        traffic.rx_packets += run_.packets;
        traffic.rx_bytes += run_.bytes;
        qp->totals.rx_packets += run_.packets;
        qp->totals.rx_bytes += run_.bytes;
    }
    const bool copied = copier.finish();
    kept_count_ = 0;
    if (copied || qp == nullptr) return;
    u32 failed = run_.checkpoints - 1;
    while (checkpoints_[failed].deferred > copier.copied_before_failure()) --failed;
    qp->fail_copy(checkpoints_[failed]);
}

void Engine::note_checkpoint(const QueuePair& qp, Target target) {
    // A packet that deferred nothing cannot fail later.
    if (run_.checkpoints != 0 && checkpoints_[run_.checkpoints - 1].deferred == copier.deferred()) --run_.checkpoints;
    Checkpoint& checkpoint = checkpoints_[run_.checkpoints++];
    checkpoint.deferred = copier.deferred();
    checkpoint.target = target;
    qp.save(checkpoint);
}

void Engine::end_turn() {
    for (u32 fired = 0; fired < tunables::timers_per_turn && !timers_.empty() && timers_.begin()->first <= now_;
         ++fired) {
        QueuePair& qp = pop_timer();
        qp.expire();
        arm(qp);
    }
    completions.publish();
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

void Engine::transmit(TxBatch& batch) {
    while (!answering_.empty() && batch.room() > tunables::burst) {
        QueuePair& qp = answering_.pop();
        const u32 mark = batch.size();
        const u32 bytes = batch.sealed_bytes();
        qp.answer(batch);
        finish_visit(qp, batch, mark, bytes);
        if (qp.responder.has_output()) schedule(qp);
    }
    // QPs that have waited for an egress keep their order, and share the turn with the others.
    for (auto& [number, queue] : held_) {
        if ((full_ & egress::bit(number)) == 0 && batch.room() > tunables::quantum)
            serve(queue, batch, runnable_.empty() ? tunables::burst : tunables::quantum);
    }
    serve(runnable_, batch, tunables::burst);
}

void Engine::serve(FairQueue& queue, TxBatch& batch, u32 budget) {
    // A QP that has filled its quantum goes round again while the burst has room. The count of visits bounds a
    // turn whose QPs send nothing.
    const u32 limit = batch.size() + std::min(batch.room(), budget);
    u32 owed = queue.size();
    for (u32 visits = 0; owed != 0 && !queue.empty() && batch.size() < limit && visits < TxBatch::capacity; ++visits) {
        QueuePair& qp = queue.pop();
        const u32 mark = batch.size();
        const u32 bytes = batch.sealed_bytes();
        // A QP that is alone takes the whole burst, which halves the system calls for copied memory.
        const u32 share = queue.empty() ? tunables::burst : tunables::quantum;
        if ((full_ == 0 || !hold(qp)) && qp.visit(batch, std::min(limit - mark, share))) schedule(qp);
        if (batch.size() - mark < share) --owed;
        finish_visit(qp, batch, mark, bytes);
    }
}

bool Engine::hold(QueuePair& qp) {
    if (qp.state() == abi::QpState::error || qp.state() == abi::QpState::sqe) return false;
    // A connected QP's peer can move, and is known before the first frame.
    u32 number = qp.is_datagram() ? qp.last_egress : qp.peers_core().value_or(qp.last_egress);
    if ((full_ & egress::bit(number)) == 0) return false;
    if (qp.is_datagram() && number != egress::uplink) number = egress::datagrams;
    if ((full_ & egress::bit(number)) == 0) return false;
    held_[number].push(qp);
    return true;
}

void Engine::move_timer(QueuePair& qp, Time due) {
    if (!qp.spare_timer) qp.spare_timer = timers_.extract(qp.timer);
    qp.spare_timer.key() = due;
    qp.timer = timers_.insert(std::move(qp.spare_timer));
}

void Engine::forget(QueuePair& qp) {
    FairQueue::remove(qp);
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
