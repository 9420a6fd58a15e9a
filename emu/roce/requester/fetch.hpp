// Takes WQEs from the send queue: it reads and checks each, gives it PSNs, and enters it in the in-flight table.
// These functions are inline, so that the segmenter's instances for small messages can fold their constants in.
#pragma once

#include "emu/rm/context.hpp"
#include "emu/roce/queue_pair.hpp"
#include "emu/roce/requester/complete.hpp"

namespace pvroce::roce::requester {

// How many WQEs could be put in flight now.
inline u32 fetchable(const QueuePair& qp) {
    const u32 index = qp.requester.fetched;
    return qp.state() != abi::QpState::rts
               ? 0
               : std::min(qp.sq.tail - index, tunables::requests_in_flight - (index - qp.sq.head));
}

// Copies the next WQE to the table's `sending`. Returns false if it is bad.
inline bool read_next(QueuePair& qp) {
    State& state = qp.requester;
    if (!state.in_flight) [[unlikely]] {
        state.in_flight = qp.environment().in_flight_pool.take(state.fetched);
        if (state.buffer != nullptr) state.in_flight->buffer.begin(*state.buffer);
    }
    qp.sq.prefetch(state.fetched + tunables::prefetched_requests);
    InFlightTable::Copy& copy = state.in_flight->sending;
    copy.index.reset();
    const QpError error = qp.sq.read(state.fetched, copy.request);
    if (error) refuse(qp, state.fetched, error, copy.request.opcode());
    return !error;
}

// Whether a WQE has to wait for those before it.
inline bool must_wait(const QueuePair& qp, const queue::SendRequest& request, const queue::Opcode& opcode) {
    const State& state = qp.requester;
    if (opcode.awaits_response && state.awaiting_response >= std::max<u8>(qp.attributes.max_rd_atomic, 1)) return true;
    if (request.has(abi::send_flag::fence) && state.awaiting_response != 0) return true;
    // An earlier request may have to be sent again from the memory that this one would invalidate.
    if (opcode.operation == queue::Operation::local_invalidate && qp.sq.head != state.fetched) return true;
    // Queued copies may be from the memory whose key it changes.
    return opcode.is_local() && !qp.executor().copier.is_idle();
}

// Puts the WQE that read_next() has read in flight, unless it is bad or has to wait. `opcode` is the WQE's.
inline bool start(QueuePair& qp, const queue::Opcode& opcode, abi::QpType type, bool fits_one_packet) {
    State& state = qp.requester;
    InFlightTable& table = *state.in_flight;
    const queue::SendRequest& request = table.sending.request;
    const auto refused = [&](const QpError& error) { return refuse(qp, state.fetched, error, opcode), false; };
    if (const QpError error = qp.sq.check(request, opcode, type, type == abi::QpType::rc ? 0 : qp.client->active_mtu()))
        return refused(error);
    if (must_wait(qp, request, opcode)) return false;
    if (qp.observer.may_inject_errors() && state.injected_status == PVRDMA_WC_SUCCESS) [[unlikely]] {
        const u8 first_packet = wire::opcode(wire::Service::rc, wire::Operation{opcode.bth.only});
        state.injected_status =
            qp.observer.injected_status(opcode.is_local() ? wire::Kind::invalid : wire::opcodes[first_packet].kind);
    }
    if (state.injected_status != PVRDMA_WC_SUCCESS) return refused({Cause::injected});
    if (opcode.is_local()) {
        if (const QpError error = qp.executor().execute_locally(qp.target, request)) return refused(error);
    }

    const auto length = static_cast<u32>(request.sges.length);
    const bool is_segmented = opcode.sges == queue::Sges::gather || opcode.operation == queue::Operation::read;
    const u32 packets = opcode.is_local() ? 0 : is_segmented && !fits_one_packet ? qp.packets_for(length) : 1;
    const bool signaled = request.has(abi::send_flag::signaled) || qp.signal_all;
    const u32 index = state.fetched++;
    const Psn first = std::exchange(state.unassigned, state.unassigned + packets);
    InFlightWqe& wqe = table[index];
    wqe.wr_id = request.wqe.wr_id;
    wqe.first = first;
    wqe.packets = packets;
    wqe.length = length;
    wqe.wqe_opcode = opcode.wqe;
    wqe.signaled = signaled;
    if (opcode.awaits_response) {
        ++state.awaiting_response;
        wqe.read_piece = static_cast<u8>(std::clamp(state.window.limit / 2, 1U, tunables::read_piece));
        if (wqe.is_long_read()) ++state.long_reads;
    }
    table.sending.index = index;
    return true;
}

// Makes `copy` that of a WQE in flight. Keeping a copy of each would cost too much, so it is read and checked again.
inline QpError fetch_again(const QueuePair& qp, InFlightTable::Copy& copy, u32 index) {
    if (copy.index == index) return {};
    copy.index.reset();
    if (const QpError error = qp.sq.read(index, copy.request)) return error;
    const InFlightWqe& wqe = (*qp.requester.in_flight)[index];
    if (copy.request.wqe.opcode != wqe.wqe_opcode || copy.request.sges.length != wqe.length)
        return {Cause::request_changed, {wqe.wr_id}};
    copy.index = index;
    return {};
}

}  // namespace pvroce::roce::requester
