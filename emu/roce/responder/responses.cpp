#include "emu/roce/responder/responses.hpp"

#include "emu/roce/responder/responder.hpp"

namespace pvroce::roce::responder {
namespace {

const QpError* add_response(QueuePair& qp, TxBatch& batch, const Resource& resource, Psn psn) {
    using enum wire::Operation;
    wire::Headers headers = qp.new_headers(psn);
    headers.syndrome = wire::syndrome::ack;
    headers.msn = resource.msn;
    headers.operand = resource.value;
    const bool is_last = psn + 1 == resource.stop;
    const wire::Operation opening = is_last ? read_response_only : read_response_first;
    const wire::Operation continuing = is_last ? read_response_last : read_response_middle;
    headers.opcode = wire::opcode(wire::Service::rc, resource.kind == wire::Kind::atomic ? atomic_acknowledge
                                                     : psn == resource.start             ? opening
                                                                                         : continuing);
    const u32 offset = static_cast<u32>(psn - resource.start) * qp.mtu();
    wire::TxDescriptor& packet =
        batch.add(qp, qp.header_template, headers, std::min(resource.length - offset, qp.mtu()));
    if (packet.payload_size == 0) return nullptr;
    // The key is checked again, because the MR may have gone since the request came.
    const QpError* const error =
        qp.executor().read(qp.target, resource.rkey, resource.value + offset, packet.payload(), packet.filler());
    if (error != nullptr) batch.truncate(batch.size() - 1);
    return error;
}

// Adds the responses that are owed, until the batch has `limit` frames or one fails. It changes no resource.
const QpError* add_responses(QueuePair& qp, TxBatch& batch, u32 limit) {
    State& state = qp.responder;
    for (u32 at = state.unanswered; at != state.resource_count; ++at) {
        const Resource& resource = state.resource(at);
        for (Psn psn = resource.next; psn != resource.stop; psn += 1) {
            if (batch.size() == limit) return nullptr;
            if (const QpError* const error = add_response(qp, batch, resource, psn)) return error;
        }
    }
    return nullptr;
}

// That many responses have left. Afterwards, the first unanswered resource is one that has more to send.
void advance(State& state, u32 packets) {
    for (; state.owes_responses(); ++state.unanswered) {
        Resource& resource = state.resource(state.unanswered);
        const u32 sent = std::min(packets, (resource.stop.value() - resource.next.value()) & mask_24_bits);
        packets -= sent;
        resource.next += sent;
        if (sent != 0 && resource.next == resource.end) resource.was_answered = true;
        if (resource.next != resource.stop) return;
    }
}

void fail_response(QueuePair& qp, const QpError& error) {
    State& state = qp.responder;
    Resource& resource = state.resource(state.unanswered);
    // A late copy of a READ can come after the READ has completed and its memory has gone. If the requester did lose
    // the responses, it will time out.
    if (resource.was_answered) {
        resource.next = resource.stop;
        return advance(state, 0);
    }
    state.oldest = state.unanswered = state.resource_count;
    // The NAK has to name this response, and the QP will execute nothing more.
    state.epsn = resource.next;
    using Kind = queue::Refusal::Kind;
    reject(qp, {error, error.cause == Cause::memory_fault ? Kind::operational_error : Kind::access_error});
}

}  // namespace

[[gnu::noinline]] bool has_free_resource(QueuePair& qp) {
    State& state = qp.responder;
    if (qp.attributes.max_dest_rd_atomic == 0) return false;
    // The ring is made at the first request that needs it, so that a QP which never has one stays small.
    if (const u32 size = std::bit_ceil(u32{qp.attributes.max_dest_rd_atomic}); size > state.resources.size()) {
        std::vector<Resource> larger(size);
        for (u32 at = state.oldest; at != state.resource_count; ++at) larger[at & (size - 1)] = state.resource(at);
        state.resources = std::move(larger);
    }
    return state.resource_count - state.oldest < state.resources.size() || state.resource(state.oldest).was_answered;
}

[[gnu::noinline]] u32 add_resource(QueuePair& qp, const wire::Headers& request, u64 atomic_result) {
    State& state = qp.responder;
    // In a full ring, the oldest resource makes room, even if it was being answered again.
    if (state.resource_count - state.oldest == state.resources.size()) {
        if (state.unanswered == state.oldest) ++state.unanswered;
        ++state.oldest;
    }
    const wire::Kind kind = request.info().kind;
    const u32 length = kind == wire::Kind::read ? request.length : 0;
    const u32 psns = qp.packets_for(length);
    state.resource(state.resource_count++) = {.first = request.psn,
                                              .end = request.psn + psns,
                                              .start = request.psn,
                                              .stop = request.psn + psns,
                                              .next = request.psn,
                                              .msn = state.msn,
                                              .value = kind == wire::Kind::atomic ? atomic_result : request.address,
                                              .rkey = request.rkey,
                                              .length = length,
                                              .kind = kind,
                                              .was_answered = false};
    // The response acknowledges all that came before it.
    state.syndrome_due.reset();
    qp.schedule();
    return psns;
}

// A request that is too old to be found has been answered, and its sender has moved on.
void repeat_response(QueuePair& qp, const wire::Headers& request) {
    State& state = qp.responder;
    // Newest first, because PSNs wrap, and an old resource can have the same ones.
    for (u32 at = state.resource_count; at != state.oldest;) {
        Resource& resource = state.resource(--at);
        if (request.psn < resource.first || request.psn >= resource.end || resource.kind != request.info().kind)
            continue;
        if (resource.kind == wire::Kind::read) {
            if (qp.packets_for(request.length) > static_cast<u32>(resource.end - request.psn)) return;
            resource.stop = request.psn + qp.packets_for(request.length);
            resource.value = request.address;
            resource.rkey = request.rkey;
            resource.length = request.length;
        }
        resource.start = resource.next = request.psn;
        if (at - state.oldest < state.unanswered - state.oldest) state.unanswered = at;
        return qp.schedule();
    }
}

void send_responses(QueuePair& qp, TxBatch& batch, u32 budget) {
    const u32 limit = batch.size() + budget;
    while (qp.responder.owes_responses()) {
        const u32 frames = batch.size();
        const QpError* const refused = add_responses(qp, batch, limit);
        // No response counts as sent until its payload is in place.
        if (!qp.environment().run_copies()) return batch.close_at(frames);
        const bool is_unreadable = batch.truncate_at(qp.executor().copier.first_unfilled()).has_value();
        qp.executor().end_batch();
        advance(qp.responder, batch.size() - frames);
        if (!is_unreadable && refused == nullptr) return;
        fail_response(qp, is_unreadable ? QpError{Cause::memory_fault} : *refused);
    }
}

void drop_responses(QueuePair& qp) {
    State& state = qp.responder;
    // They would have acknowledged the requests before them.
    if (state.owes_responses() && !state.syndrome_due) schedule_ack(qp, wire::syndrome::ack);
    state.oldest = state.unanswered = state.resource_count;
}

}  // namespace pvroce::roce::responder
