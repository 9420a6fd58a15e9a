// What the responder sends: READ responses, atomic results, ACKs and NAKs, in PSN order.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {

using wire::Operation;

void Responder::keep_replies(u32 count) {
    // As on HCAs, 0 works as 1.
    const u32 size = std::bit_ceil(std::max(count, 1U));
    if (size <= replies_.size()) return;
    std::vector<Reply> larger(size);
    for (u32 at = oldest_; at != reply_count_; ++at) larger[at & (size - 1)] = reply_at(at);
    replies_ = std::move(larger);
}

void Responder::answer(u8 syndrome) {
    syndrome_ = syndrome;
    qp_.engine().schedule_answer(qp_);
}

Responder::Rejection Responder::make_room_for_reply() {
    if (reply_count_ - oldest_ < replies_.size()) return {};
    // At the QP's first READ or atomic, so that one which never has any stays small.
    keep_replies(qp_.attributes.max_dest_rd_atomic);
    if (reply_count_ - oldest_ < replies_.size()) return {};
    if (!reply_at(oldest_).answered) {
        return {{Cause::too_many_reads, {qp_.attributes.max_dest_rd_atomic}}, wire::syndrome::invalid_request};
    }
    if (unsent_ == oldest_++) ++unsent_;
    return {};
}

void Responder::add_reply(const Reply& reply) {
    reply_at(reply_count_++) = reply;
    // The response acknowledges all that came before it.
    syndrome_.reset();
    qp_.schedule();
}

// A request that is too old to be found has been answered, and its sender has moved on.
void Responder::repeat_reply(const wire::Headers& headers) {
    const bool is_atomic = headers.info().kind == wire::Kind::atomic;
    for (u32 at = oldest_; at != reply_count_; ++at) {
        Reply& reply = reply_at(at);
        if (headers.psn < reply.first || headers.psn >= reply.end || reply.is_atomic != is_atomic) continue;
        if (!is_atomic) {
            if (qp_.packets_for(headers.length) > static_cast<u32>(reply.end - headers.psn)) return;
            reply.stop = headers.psn + qp_.packets_for(headers.length);
            reply.value = headers.address;
            reply.rkey = headers.rkey;
            reply.remaining = headers.length;
        }
        reply.next = headers.psn;
        reply.begun = false;
        if (at - oldest_ < unsent_ - oldest_) unsent_ = at;
        return qp_.schedule();
    }
}

bool Responder::transmit(Outbox& outbox, u32 budget) {
    const u32 mark = outbox.size();
    mem::Copier& copier = qp_.engine().copier;
    std::optional<Psn> first_sent;
    while (has_replies()) {
        Reply& reply = reply_at(unsent_);
        if (reply.next == reply.stop) {
            ++unsent_;
            continue;
        }
        if (outbox.size() - mark == budget) break;
        if (!first_sent) first_sent = reply.next;
        if (const Fault fault = send_reply(outbox, reply))
            give_up_replies(reply.next, {fault, wire::syndrome::access_error});
    }
    if (first_sent && !copier.finish()) {
        outbox.truncate(mark);
        give_up_replies(*first_sent, {{Cause::memory_fault}, wire::syndrome::operational_error});
    }

    if (syndrome_ && !has_replies() && outbox.room() != 0) {
        wire::Headers headers = qp_.new_headers(*syndrome_ == wire::syndrome::ack ? expected_.previous() : expected_);
        headers.opcode = wire::opcode(wire::Service::rc, Operation::acknowledge);
        headers.syndrome = *std::exchange(syndrome_, std::nullopt);
        headers.msn = msn_;
        outbox.add(qp_, qp_.envelope, headers, 0);
    }
    outbox.seal();
    return outbox.size() != mark;
}

Fault Responder::send_reply(Outbox& outbox, Reply& reply) {
    wire::Headers headers = qp_.new_headers(reply.next);
    headers.syndrome = wire::syndrome::ack;
    headers.msn = reply.msn;
    const bool last = reply.next + 1 == reply.stop;
    if (reply.is_atomic) {
        headers.opcode = wire::opcode(wire::Service::rc, Operation::atomic_acknowledge);
        headers.operand = reply.value;
        outbox.add(qp_, qp_.envelope, headers, 0);
    } else {
        const Operation opening = last ? Operation::read_response_only : Operation::read_response_first;
        const Operation continuing = last ? Operation::read_response_last : Operation::read_response_middle;
        headers.opcode = wire::opcode(wire::Service::rc, reply.begun ? continuing : opening);
        const u32 size = std::min(reply.remaining, qp_.mtu());
        mem::Place place;
        // The MR may have gone since the request came.
        if (size != 0) {
            const rm::Range range{reply.rkey, reply.value, size};
            if (const Fault fault = qp_.adapter.keys.check(qp_.accessor(), range, abi::access::remote_read, place))
                return fault;
        }
        if (!qp_.read(place, outbox.add(qp_, qp_.envelope, headers, size), 0, size)) {
            outbox.truncate(outbox.size() - 1);
            return {Cause::memory_fault};
        }
        reply.value += size;
        reply.remaining -= size;
    }
    reply.begun = true;
    reply.next += 1;
    if (reply.next == reply.end) reply.answered = true;
    return {};
}

void Responder::give_up_replies(Psn psn, const Rejection& rejection) {
    oldest_ = unsent_ = reply_count_;
    expected_ = psn;
    reject(rejection);
}

void Responder::retract(Psn psn) { give_up_replies(psn, {{Cause::memory_fault}, wire::syndrome::operational_error}); }

}  // namespace pvroce::roce
