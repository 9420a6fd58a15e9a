// What a requester does about silence: probes, the ACK timeout and retries.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

Duration ack_timeout(u8 exponent) { return Duration{std::int64_t{4096} << exponent}; }

}  // namespace

void Requester::note_sent() {
    if (next_ > sent_) {
        if (timed_since_ == never) {
            timed_ = sent_;
            timed_since_ = qp_.engine().now();
        }
        sent_ = next_;
    }
    if (timeout_at_ == never && !awaits_report_) restart_timers();
}

void Requester::stop_timers() {
    timeout_at_ = probe_at_ = never;
    awaits_report_ = false;
}

void Requester::restart_timers() {
    stop_timers();
    if (unacked_ == sent_ || qp_.type != abi::QpType::rc || qp_.attributes.timeout == 0) return;
    const Time now = qp_.engine().now();
    timeout_at_ = now + ack_timeout(qp_.attributes.timeout);
    probe_at_ = now + probe_wait();
    qp_.engine().arm(qp_);
}

Duration Requester::probe_wait() const {
    const Duration round_trip = round_trip_.count() != 0 ? round_trip_ : tunables::assumed_round_trip;
    const Duration first = std::clamp(tunables::probe_round_trips * (round_trip + jitter_), tunables::shortest_probe,
                                      tunables::longest_probe);
    return std::min(first * (1U << probes_), tunables::longest_probe);
}

void Requester::back_off() {
    constexpr u8 most_doublings = 20;
    probes_ = std::min<u8>(probes_ + 1, most_doublings);
}

bool Requester::expire() {
    const Time now = qp_.engine().now();
    if (deadline() > now) return false;
    if (rnr_until_ != never) {
        // The timers start again when the packet leaves.
        rnr_until_ = never;
        stop_timers();
        go_back(true);
        return false;
    }
    if (timeout_at_ <= now) return time_out();
    probe();
    return false;
}

// A probe spends no retry and leaves the ACK timer alone, so a stalled peer gets all of its time.
void Requester::probe() {
    back_off();
    probe_at_ = qp_.engine().now() + probe_wait();
    if (qp_.engine().find_backlog(qp_, false) == Backlog::waiting) return;
    if (awaiting_response_ != 0 || next_ - unacked_ <= 1) return go_back(true);
    probe_packets_due_ = 2;
    timed_since_ = never;
    qp_.schedule();
}

// The timeout is for a silent peer or a lossy wire. It does not count while the packet that would draw an answer, or
// that answer, is still in one of the daemon's own queues.
bool Requester::time_out() {
    const bool has_yet_to_ask = !answer_asked_ || (next_ == unacked_ && !one_packet_);
    const Backlog backlog = (has_yet_to_ask && qp_.run_link.linked) || report_is_due_
                                ? Backlog::waiting
                                : qp_.engine().find_backlog(qp_, true);
    if (backlog == Backlog::none) {
        spend_retry();
    } else if (backlog == Backlog::waiting) {
        postpone_timeout();
    } else {
        stop_timers();
        report_is_due_ = awaits_report_ = true;
    }
    return backlog == Backlog::none;
}

bool Requester::on_backlog_report(bool waiting) {
    report_is_due_ = false;
    if (!awaits_report_) return false;
    waiting ? postpone_timeout() : spend_retry();
    return !waiting;
}

// Each wait is longer than the last, or thousands of QPs with short timeouts would keep a core busy with timers.
void Requester::postpone_timeout() {
    back_off();
    restart_timers();
    timeout_at_ = std::max(timeout_at_, probe_at_);
}

void Requester::spend_retry() {
    if (retries_++ >= qp_.attributes.retry_count) {
        return fail_oldest(
            PVRDMA_WC_RETRY_EXC_ERR,
            {Cause::retry_exceeded, {qp_.attributes.dest_qpn, unacked_.value(), qp_.attributes.retry_count}});
    }
    // The timers start again when the packet leaves.
    stop_timers();
    go_back(true);
}

}  // namespace pvroce::roce
