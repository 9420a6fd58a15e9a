#include "emu/roce/requester/complete.hpp"

#include "emu/roce/diagnosis.hpp"
#include "emu/roce/requester/fetch.hpp"
#include "emu/roce/requester/recovery.hpp"

namespace pvroce::roce::requester {
namespace {

void start_at(State& state, Psn psn) {
    state.snd_una = state.snd_nxt = state.snd_max = state.unassigned = psn;
    state.awaiting_response = state.long_reads = 0;
    state.injected_status = PVRDMA_WC_SUCCESS;
    state.ack_requested = true;
    state.recovery = {};
    state.round_trip.stop_timing();
    state.round_trip.doublings = 0;
}

// A packet from the responder acknowledges all before it, but it cannot stand in for a response. Returns false if a WQE
// before `psn` still lacks one, which is then asked for again.
bool acknowledge_before(QueuePair& qp, Psn psn) {
    State& state = qp.requester;
    Psn reached = psn;
    for (u32 index = qp.sq.head; state.awaiting_response != 0 && index != state.fetched; ++index) {
        const InFlightWqe& wqe = (*state.in_flight)[index];
        if (wqe.first >= psn) break;
        if (!wqe.opcode().awaits_response) continue;
        reached = std::max(wqe.first, state.snd_una);
        break;
    }
    acknowledge(qp, reached);
    if (!state.in_flight) return false;
    if (reached != psn && !state.recovery.went_back) fast_retransmit(qp);
    return reached == psn;
}

void on_ack_or_nak(QueuePair& qp, const wire::Headers& headers) {
    namespace syndrome = wire::syndrome;
    const u8 type = headers.syndrome & syndrome::type_mask;
    if (type == 0) {
        acknowledge_before(qp, headers.psn + 1);
        return;
    }
    if (!acknowledge_before(qp, headers.psn)) return;
    if (type == syndrome::rnr_nak) return on_rnr_nak(qp, headers.syndrome & syndrome::value_mask);

    const u32 peer = qp.attributes.dest_qpn;
    switch (headers.syndrome) {
    case syndrome::sequence_error:
        if (qp.requester.recovery.rnr_until == never) fast_retransmit(qp);
        break;
    case syndrome::invalid_request:
        return fail_oldest(qp, PVRDMA_WC_REM_INV_REQ_ERR, {Cause::remote_invalid_request, {peer}});
    case syndrome::access_error: return fail_oldest(qp, PVRDMA_WC_REM_ACCESS_ERR, {Cause::remote_access_error, {peer}});
    case syndrome::operational_error:
        return fail_oldest(qp, PVRDMA_WC_REM_OP_ERR, {Cause::remote_operation_error, {peer}});
    default: return fail_oldest(qp, PVRDMA_WC_BAD_RESP_ERR, {Cause::bad_response, {headers.opcode, 0}});
    }
}

// Every PSN before the response's has been acknowledged, or is that of a pending response. Returns false, with nothing
// changed, if the response is bad and others are pending.
bool on_response(QueuePair& qp, const wire::Packet& packet) {
    const wire::Headers& headers = packet.headers;
    queue::Executor& executor = qp.executor();
    const bool is_behind_others = executor.pending() != 0;
    const auto fail = [&](abi::WcStatus status, const QpError& error) {
        if (!is_behind_others) fail_oldest(qp, status, error);
        return !is_behind_others;
    };
    InFlightTable& table = *qp.requester.in_flight;
    u32 index = qp.sq.head;
    while (table[index].end() <= headers.psn) ++index;
    const InFlightWqe& wqe = table[index];
    const queue::Opcode& opcode = wqe.opcode();
    const u32 offset = static_cast<u32>(headers.psn - wqe.first) * qp.mtu();
    // A READ's responses may restart at any packet type, so only their length is checked. FLUSH and ATOMIC WRITE are
    // answered as an empty READ is.
    const u32 length = opcode.operation == queue::Operation::read ? std::min(wqe.length - offset, qp.mtu()) : 0;
    const wire::Kind kind = opcode.is_atomic() ? wire::Kind::atomic_acknowledge : wire::Kind::read_response;
    if (!opcode.awaits_response || headers.info().kind != kind || packet.payload.size() != length)
        return fail(PVRDMA_WC_BAD_RESP_ERR, {Cause::bad_response, {headers.opcode, packet.payload.size()}});

    if (const QpError error = fetch_again(qp, table.reading, index)) return fail(PVRDMA_WC_LOC_QP_OP_ERR, error);
    const queue::SgeList& sges = table.reading.request.sges;
    if (const QpError* const error = opcode.is_atomic()
                                         ? executor.store_response(qp.target, sges, headers.operand)
                                         : executor.store_response(qp.target, sges, offset, packet.payload)) {
        return fail(PVRDMA_WC_LOC_PROT_ERR, *error);
    }
    if (executor.pending() == 0) acknowledge(qp, headers.psn + 1);
    return true;
}

// An ACK may have opened the window, or drained the send queue, which the library may then have.
void resume_sending(QueuePair& qp) {
    PVROCE_ASSERT(qp.requester.psns_are_in_order());
    if (qp.has_unsent() || qp.state() == abi::QpState::sqd || qp.pairing) qp.schedule();
}

}  // namespace

[[gnu::noinline]] bool receive(QueuePair& qp, const wire::Packet& packet) {
    const State& state = qp.requester;
    const wire::Headers& headers = packet.headers;
    const bool is_ack = headers.info().kind == wire::Kind::acknowledge;
    if (const u32 pending = qp.executor().pending(); pending != 0) {
        const bool is_next = headers.psn == state.snd_una + pending && headers.psn < state.snd_max;
        return !is_ack && is_next && qp.executor().takes_response() && on_response(qp, packet);
    }
    if (!state.in_flight || headers.psn < state.snd_una || headers.psn >= state.snd_max) {
        qp.observer.on_duplicate();
        return true;
    }
    if (is_ack) {
        on_ack_or_nak(qp, headers);
    } else if (acknowledge_before(qp, headers.psn)) {
        on_response(qp, packet);
    }
    resume_sending(qp);
    return true;
}

bool finish(QueuePair& qp, queue::Executor& executor, const wire::Packet& packet) {
    const bool has_landed = executor.finish_response();
    has_landed ? acknowledge(qp, packet.headers.psn + 1)
               : fail_oldest(qp, PVRDMA_WC_LOC_PROT_ERR, {Cause::memory_fault});
    resume_sending(qp);
    return has_landed;
}

void acknowledge(QueuePair& qp, Psn psn) {
    State& state = qp.requester;
    if (psn == state.snd_una) return;
    state.round_trip.on_acknowledged(psn, qp.environment().now);
    state.window.on_acknowledged(static_cast<u32>(psn - state.snd_una), state.unacknowledged(),
                                 tunables::usual_window * qp.packets_as_one, state.round_trip);
    state.snd_una = psn;
    if (state.snd_nxt <= psn) seek(qp, psn);
    state.was_answered = true;
    state.recovery = {};
    restart_timers(qp);
    retire_finished(qp);
}

[[gnu::flatten]] void retire_finished(QueuePair& qp) {
    State& state = qp.requester;
    queue::CompletionWriter& completions = qp.environment().completions;
    // A completion that overruns its CQ fails the QP, which takes the table away.
    while (state.in_flight && qp.sq.head != state.sending) {
        const InFlightWqe& wqe = (*state.in_flight)[qp.sq.head];
        if (wqe.end() > state.snd_una) break;
        if (state.awaiting_response != 0 && wqe.opcode().awaits_response) {
            --state.awaiting_response;
            if (wqe.is_long_read()) --state.long_reads;
        }
        completions.retire(qp.sq);
        if (!wqe.signaled) continue;
        completions.complete(qp.queues, *qp.send_cq, queue::send_cqe(wqe.wr_id, qp.handle, wqe.opcode(), wqe.length),
                             false);
    }
    if (state.in_flight && qp.sq.head == state.fetched)
        qp.environment().in_flight_pool.give_back(std::move(state.in_flight));
}

[[gnu::noinline]] void fail_oldest(QueuePair& qp, abi::WcStatus status, const QpError& error) {
    const State& state = qp.requester;
    queue::WorkQueue& sq = qp.sq;
    const u32 opcode = sq.head != state.fetched ? (*state.in_flight)[sq.head].opcode().cqe : u32{PVRDMA_WC_SEND};
    abi::Cqe entry = queue::new_cqe(sq.wr_id(sq.head), qp.handle, opcode);
    entry.status = status;
    entry.vendor_err = raw(error.cause);
    const QpError explained = diagnose_oldest(qp, error);
    qp.environment().completions.retire(sq);
    qp.report(explained);
    qp.stop_sending();
    qp.environment().completions.complete(qp.queues, *qp.send_cq, entry, false);
}

[[gnu::noinline]] void refuse(QueuePair& qp, u32 index, const QpError& error, const queue::Opcode& opcode) {
    if (index != qp.sq.head) return;
    fail_oldest(
        qp, error.cause == Cause::injected ? qp.requester.injected_status : queue::local_status(error.cause, opcode),
        error);
}

void abandon(QueuePair& qp) {
    State& state = qp.requester;
    if (state.in_flight) qp.environment().in_flight_pool.give_back(std::move(state.in_flight));
    state.sending = state.fetched = qp.sq.head;
    start_at(state, state.snd_max);
}

void start_afresh(QueuePair& qp, Psn psn) {
    State& state = qp.requester;
    start_at(state, psn);
    state.window = {};
    state.round_trip = {};
    state.was_answered = false;
}

}  // namespace pvroce::roce::requester
