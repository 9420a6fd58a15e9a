// The requester's bookkeeping: positions, retirement and timers.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

u32 completion_opcode(u32 request_opcode) {
    switch (request_opcode) {
    case PVRDMA_WR_RDMA_WRITE:
    case PVRDMA_WR_RDMA_WRITE_WITH_IMM: return PVRDMA_WC_RDMA_WRITE;
    case PVRDMA_WR_RDMA_READ: return PVRDMA_WC_RDMA_READ;
    case PVRDMA_WR_ATOMIC_CMP_AND_SWP: return PVRDMA_WC_COMP_SWAP;
    case PVRDMA_WR_ATOMIC_FETCH_AND_ADD: return PVRDMA_WC_FETCH_ADD;
    case PVRDMA_WR_LOCAL_INV: return PVRDMA_WC_LOCAL_INV;
    case PVRDMA_WR_FAST_REG_MR: return PVRDMA_WC_FAST_REG_MR;
    case PVRDMA_WR_BIND_MW: return PVRDMA_WC_BIND_MW;
    default: return PVRDMA_WC_SEND;
    }
}

Duration ack_timeout(u8 exponent) { return Duration{std::int64_t{4096} << exponent}; }

}  // namespace

bool Requester::has_unstarted() const { return started_ != qp_.sq.tail; }

void Requester::abandon() {
    if (flight_) qp_.engine().give_back(std::move(flight_));
    cursor_ = started_ = qp_.sq.head;
    start_at(sent_);
}

void Requester::start_at(Psn psn) {
    unacked_ = next_ = sent_ = end_ = psn;
    awaiting_response_ = retries_ = rnr_retries_ = probes_ = 0;
    one_packet_ = went_back_ = false;
    timeout_at_ = probe_at_ = rnr_until_ = timed_since_ = never;
}

Fault Requester::load(Flight::Copy& copy, u32 index) const {
    if (copy.index == index) return {};
    // Copying every request in flight would cost too much, so it is read and checked again.
    copy.index.reset();
    if (const Fault fault = qp_.sq.read(index, copy.request)) return fault;
    const StartedRequest& started = record(index);
    if (copy.request.wqe.opcode != started.opcode || copy.request.sges.length != started.length) {
        return {Cause::request_changed, {started.wr_id}};
    }
    copy.index = index;
    return {};
}

void Requester::advance_to(Psn psn) {
    if (psn == unacked_) return;
    unacked_ = psn;
    if (next_ <= psn) seek(psn);
    retries_ = rnr_retries_ = probes_ = 0;
    one_packet_ = went_back_ = false;
    rnr_until_ = never;
    if (timed_since_ != never && psn > timed_) {
        const Duration sample = qp_.engine().now() - std::exchange(timed_since_, never);
        round_trip_ = round_trip_.count() == 0 ? sample : (7 * round_trip_ + sample) / 8;
    }
    restart_timers();
    retire_finished();
}

void Requester::retire_finished() {
    rm::WorkQueue& sq = qp_.sq;
    while (flight_ && sq.head != cursor_ && record(sq.head).end() <= unacked_) {
        const StartedRequest done = record(sq.head);
        if (done.awaits_response()) --awaiting_response_;
        qp_.engine().publisher.retire(sq);
        if (!done.signaled) continue;
        abi::Cqe entry = qp_.new_completion(done.wr_id, completion_opcode(done.opcode));
        entry.byte_len = done.awaits_response() && done.opcode != PVRDMA_WR_RDMA_READ ? sizeof(u64) : done.length;
        qp_.complete(*qp_.send_cq, entry, false);
    }
    if (flight_ && sq.head == started_) qp_.engine().give_back(std::move(flight_));
}

void Requester::fail_oldest(abi::WcStatus status, const Fault& fault) {
    rm::WorkQueue& sq = qp_.sq;
    const u32 opcode = sq.head != started_ ? completion_opcode(record(sq.head).opcode) : u32{PVRDMA_WC_SEND};
    abi::Cqe entry = qp_.new_completion(sq.wr_id(sq.head), opcode);
    entry.status = status;
    entry.vendor_err = raw(fault.cause);
    qp_.engine().publisher.retire(sq);
    qp_.report(fault);
    qp_.stop_sending();
    qp_.complete(*qp_.send_cq, entry, false);
}

void Requester::seek(Psn psn) {
    if (psn < next_) cursor_ = qp_.sq.head;
    next_ = psn;
    while (cursor_ != started_ && record(cursor_).end() <= psn) ++cursor_;
}

void Requester::go_back(bool one_packet_first) {
    seek(unacked_);
    one_packet_ = one_packet_first;
    went_back_ = true;
    // An ACK could answer either copy of the timed packet.
    timed_since_ = never;
    qp_.schedule();
}

void Requester::note_sent() {
    if (next_ > sent_) {
        if (timed_since_ == never && !went_back_) {
            timed_ = sent_;
            timed_since_ = qp_.engine().now();
        }
        sent_ = next_;
    }
    if (timeout_at_ == never) restart_timers();
}

void Requester::restart_timers() {
    timeout_at_ = probe_at_ = never;
    if (unacked_ == sent_ || qp_.type != abi::QpType::rc || qp_.attributes.timeout == 0) return;
    const Time now = qp_.engine().now();
    timeout_at_ = now + ack_timeout(qp_.attributes.timeout);
    probe_at_ = now + probe_wait();
    qp_.engine().arm(qp_);
}

Duration Requester::probe_wait() const {
    const Duration round_trip = round_trip_.count() != 0 ? round_trip_ : tunables::assumed_round_trip;
    const Duration first =
        std::clamp(tunables::probe_round_trips * round_trip, tunables::shortest_probe, tunables::longest_probe);
    return std::min(first * (1U << probes_), tunables::longest_probe);
}

void Requester::expire() {
    const Time now = qp_.engine().now();
    if (deadline() > now) return;
    if (rnr_until_ != never) {
        rnr_until_ = never;
        restart_timers();
    } else if (timeout_at_ <= now) {
        if (retries_++ >= qp_.attributes.retry_count) {
            return fail_oldest(
                PVRDMA_WC_RETRY_EXC_ERR,
                {Cause::retry_exceeded, {qp_.attributes.dest_qpn, unacked_.value(), qp_.attributes.retry_count}});
        }
        restart_timers();
    } else {
        // A probe spends no retry and leaves the ACK timer alone, so a stalled peer gets all of its time.
        constexpr u8 most_doublings = 20;
        probes_ = std::min<u8>(probes_ + 1, most_doublings);
        probe_at_ = now + probe_wait();
    }
    go_back(true);
}

}  // namespace pvroce::roce
