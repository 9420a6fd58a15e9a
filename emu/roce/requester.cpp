// The requester's bookkeeping: positions, the window and retirement.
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

Work work_of(u32 request_opcode) {
    switch (completion_opcode(request_opcode)) {
    case PVRDMA_WC_SEND: return Work::send;
    case PVRDMA_WC_RDMA_WRITE: return Work::write;
    case PVRDMA_WC_RDMA_READ: return Work::read;
    case PVRDMA_WC_COMP_SWAP:
    case PVRDMA_WC_FETCH_ADD: return Work::atomic;
    default: return Work::none;
    }
}

}  // namespace

bool Requester::has_unstarted() const { return started_ != qp_.sq.tail; }

void Requester::abandon() {
    if (flight_) qp_.engine().give_back(std::move(flight_));
    cursor_ = started_ = qp_.sq.head;
    start_at(sent_);
}

void Requester::start_afresh(Psn psn) {
    start_at(psn);
    window_ = tunables::largest_window;
    window_credit_ = stale_packets_ = 0;
    round_trip_ = jitter_ = {};
    was_answered_ = false;
}

void Requester::start_at(Psn psn) {
    unacked_ = next_ = sent_ = end_ = psn;
    awaiting_response_ = long_reads_ = retries_ = rnr_retries_ = probes_ = probe_packets_due_ = 0;
    injected_ = PVRDMA_WC_SUCCESS;
    answer_asked_ = true;
    one_packet_ = went_back_ = awaits_report_ = false;
    timeout_at_ = probe_at_ = rnr_until_ = rnr_since_ = timed_since_ = never;
}

QpError Requester::load(Flight::Copy& copy, u32 index) const {
    if (copy.index == index) return {};
    // Copying every request in flight would cost too much, so it is read and checked again.
    copy.index.reset();
    if (const QpError error = qp_.sq.read(index, copy.request)) return error;
    const StartedRequest& started = record(index);
    if (copy.request.wqe.opcode != started.opcode || copy.request.sges.length != started.length) {
        return {Cause::request_changed, {started.wr_id}};
    }
    copy.index = index;
    return {};
}

void Requester::advance_to(Psn psn) {
    if (psn == unacked_) return;
    if (window_ != tunables::largest_window) grow_window(static_cast<u32>(psn - unacked_));
    unacked_ = psn;
    if (next_ <= psn) seek(psn);
    retries_ = rnr_retries_ = probe_packets_due_ = 0;
    one_packet_ = went_back_ = false;
    was_answered_ = true;
    rnr_until_ = rnr_since_ = never;
    if (timed_since_ != never && psn > timed_) note_round_trip(qp_.engine().now() - std::exchange(timed_since_, never));
    restart_timers();
    retire_finished();
}

// Progress alone does not end the probes' back-off. On a path that has become slow, every flight would then be
// probed before it could be timed.
void Requester::note_round_trip(Duration sample) {
    probes_ = 0;
    if (round_trip_.count() == 0) round_trip_ = std::max(sample, Duration{1});
    jitter_ += (std::chrono::abs(sample - round_trip_) - jitter_) / 4;
    round_trip_ += (sample - round_trip_) / 8;
}

void Requester::retire_finished() {
    queue::WorkQueue& sq = qp_.sq;
    while (flight_ && sq.head != cursor_ && record(sq.head).end() <= unacked_) {
        const StartedRequest& done = record(sq.head);
        if (done.awaits_response()) --awaiting_response_;
        if (done.is_long_read()) --long_reads_;
        qp_.engine().completions.retire(sq);
        if (!done.signaled) continue;
        abi::Cqe entry = qp_.new_completion(done.wr_id, completion_opcode(done.opcode));
        entry.byte_len = done.awaits_response() && done.opcode != PVRDMA_WR_RDMA_READ ? sizeof(u64) : done.length;
        qp_.complete(*qp_.send_cq, entry, false);
    }
    if (flight_ && sq.head == started_) qp_.engine().give_back(std::move(flight_));
}

void Requester::fail_oldest(abi::WcStatus status, const QpError& error) {
    // An earlier copy that has failed comes first, and is dealt with when the burst ends.
    if (!qp_.engine().copier.drain()) return;
    queue::WorkQueue& sq = qp_.sq;
    const u32 opcode = sq.head != started_ ? completion_opcode(record(sq.head).opcode) : u32{PVRDMA_WC_SEND};
    abi::Cqe entry = qp_.new_completion(sq.wr_id(sq.head), opcode);
    entry.status = status;
    entry.vendor_err = raw(error.cause);
    QpError told = error.during(work_of(load_once<u32>(sq.slot(sq.head) + offsetof(abi::SendWqe, opcode))));
    if (queue::SendRequest request; error.cause == Cause::remote_access_error && !sq.read(sq.head, request)) {
        const auto& wr = request.wqe.wr;
        told.values = {error.values[0], request.sges.length, wr.rdma.remote_addr,
                       told.work == Work::atomic ? wr.atomic.rkey : wr.rdma.rkey};
    }
    const bool concerns_peer = error.cause >= Cause::bad_response && error.cause <= Cause::remote_operation_error &&
                               error.cause != Cause::rnr_retry_exceeded;
    qp_.engine().completions.retire(sq);
    qp_.report(concerns_peer ? qp_.with_peers_side(told, was_answered_) : told);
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
    probe_packets_due_ = 0;
    // An ACK could answer either copy of the timed packet.
    timed_since_ = never;
    qp_.schedule();
}

void Requester::grow_window(u32 arrived) {
    stale_packets_ -= std::min(stale_packets_, arrived);
    const u32 price = std::min(window_, tunables::packets_to_grow_window);
    window_credit_ += arrived;
    window_ = std::min(window_ + window_credit_ / price, tunables::largest_window);
    window_credit_ %= price;
}

// The rate alone would take many round trips to fall as far as an incast needs, and all the while the queue overflows.
void Requester::heed_congestion() {
    const auto in_flight = static_cast<u32>(next_ - unacked_);
    if (stale_packets_ != 0 || in_flight == 0) return;
    stale_packets_ = in_flight;
    window_ = std::max(std::min(window_, in_flight) / 2, tunables::smallest_congested_window);
}

// The peer has shown a gap.
void Requester::repair_loss() {
    if (window_ > tunables::smallest_window) window_ = std::max(window_ / 2, tunables::smallest_window);
    go_back(false);
    // The peer lacks this packet, so an answer can only be to the copy that follows.
    timed_ = unacked_;
    timed_since_ = qp_.engine().now();
    if (probe_at_ == never) return;
    probe_at_ = qp_.engine().now() + probe_wait();
    qp_.engine().arm(qp_);
}

}  // namespace pvroce::roce
