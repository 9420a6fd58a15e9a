// What a requester does about loss and silence: go-back-N, probes, the ACK timeout, and RNR NAKs.
#pragma once

#include "emu/roce/queue_pair.hpp"

namespace pvroce::roce::requester {

// Makes a PSN that some WQE in flight has, or the one after them all, the next to be sent.
inline void seek(QueuePair& qp, Psn psn) {
    State& state = qp.requester;
    if (psn < state.snd_nxt) state.sending = qp.sq.head;
    state.snd_nxt = psn;
    while (state.sending != state.fetched && (*state.in_flight)[state.sending].end() <= psn) ++state.sending;
}

// Starts the ACK timeout and the wait for a probe from now, if any packet is unacknowledged.
inline void restart_timers(QueuePair& qp) {
    State& state = qp.requester;
    Recovery& recovery = state.recovery;
    recovery.timeout_at = recovery.probe_at = never;
    recovery.awaits_backlog_report = false;
    if (state.snd_una == state.snd_max || qp.type != abi::QpType::rc || qp.attributes.timeout == 0) return;
    const Time now = qp.environment().now;
    // The attribute is the exponent in 4.096 us * 2^timeout.
    recovery.timeout_at = now + Duration{std::int64_t{4096} << qp.attributes.timeout};
    recovery.probe_at = now + state.round_trip.probe_timeout();
    qp.set_timer();
}

// The packets before snd_nxt have left.
inline void on_sent(QueuePair& qp) {
    State& state = qp.requester;
    if (state.snd_nxt > state.snd_max) {
        if (!state.round_trip.is_timing()) state.round_trip.start_timing(state.snd_max, qp.environment().now);
        state.snd_max = state.snd_nxt;
    }
    if (state.recovery.timeout_at == never && !state.recovery.awaits_backlog_report) restart_timers(qp);
}

// The peer has shown that it lacks the packet at snd_una.
void fast_retransmit(QueuePair& qp);
void on_rnr_nak(QueuePair& qp, u8 timer);
// Does what is due at the state's deadline.
void on_timer(QueuePair& qp);
// `waiting` is whether the peer's core found answers for this QP still waiting to be sent.
void on_backlog_report(QueuePair& qp, bool waiting);

}  // namespace pvroce::roce::requester
