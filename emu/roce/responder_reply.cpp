// What the responder sends: READ responses, atomic results, ACKs and NAKs, in PSN order.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {

using wire::Operation;

void Responder::keep_replies(u32 count) {
    const u32 size = std::bit_ceil(count);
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
    const Rejection too_many{{Cause::too_many_reads, {qp_.attributes.max_dest_rd_atomic}},
                             wire::syndrome::invalid_request};
    if (qp_.attributes.max_dest_rd_atomic == 0) return too_many;
    if (reply_count_ - oldest_ < replies_.size()) return {};
    // At the QP's first READ or atomic, so that one which never has any stays small.
    keep_replies(qp_.attributes.max_dest_rd_atomic);
    if (reply_count_ - oldest_ < replies_.size()) return {};
    if (!reply_at(oldest_).answered) return too_many;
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
    // Newest first, because PSNs wrap, and an old reply can have the same ones.
    for (u32 at = reply_count_; at != oldest_;) {
        Reply& reply = reply_at(--at);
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

void Responder::drop_replies() {
    // Their responses would have acknowledged the requests before them.
    if (has_replies() && !syndrome_) answer(wire::syndrome::ack);
    oldest_ = unsent_ = reply_count_;
}

void Responder::send_replies(TxBatch& batch, u32 budget) {
    // If some payload could not be read, go again one packet at a time, to learn whose it was.
    if (!try_replies(batch, budget, false)) try_replies(batch, budget, true);
}

bool Responder::try_replies(TxBatch& batch, u32 budget, bool one_by_one) {
    struct Saved {
        Reply* place;
        Reply reply;
    };
    std::array<Saved, tunables::burst> saved;
    u32 saved_count = 0;
    const u32 mark = batch.size();
    const u32 first_unsent = unsent_;
    mem::Copier& copier = qp_.engine().copier;
    while (has_replies()) {
        Reply& reply = reply_at(unsent_);
        if (reply.next == reply.stop) {
            ++unsent_;
            continue;
        }
        if (batch.size() - mark == budget) break;
        if (saved_count == 0 || saved[saved_count - 1].place != &reply) {
            if (saved_count == saved.size()) break;
            saved[saved_count++] = {&reply, reply};
        }
        const u32 frames = batch.size();
        const QpError error = send_reply(batch, reply, one_by_one);
        if (!error) continue;
        if (!copier.drain()) break;
        batch.truncate(frames);
        fail_reply(reply, error);
    }
    if (copier.finish()) return true;
    batch.truncate(mark);
    unsent_ = first_unsent;
    for (const Saved& each : std::span{saved}.first(saved_count)) *each.place = each.reply;
    return false;
}

void Responder::fail_reply(Reply& reply, const QpError& error) {
    // A late copy of a READ can come after the READ has completed and its memory has gone. If the requester did lose
    // the responses, it will time out.
    if (reply.answered) {
        reply.next = reply.stop;
        return;
    }
    oldest_ = unsent_ = reply_count_;
    expected_ = reply.next;
    reject(
        {error, error.cause == Cause::memory_fault ? wire::syndrome::operational_error : wire::syndrome::access_error});
}

bool Responder::transmit(TxBatch& batch, u32 budget) {
    const u32 mark = batch.size();
    if (has_replies()) send_replies(batch, budget);
    if (syndrome_ && !has_replies() && batch.room() != 0) {
        wire::Headers headers = qp_.new_headers(*syndrome_ == wire::syndrome::ack ? expected_.previous() : expected_);
        headers.opcode = wire::opcode(wire::Service::rc, Operation::acknowledge);
        headers.syndrome = *std::exchange(syndrome_, std::nullopt);
        headers.msn = msn_;
        batch.add(qp_, qp_.header_template, headers, 0);
    }
    batch.append_icrc();
    return batch.size() != mark;
}

QpError Responder::send_reply(TxBatch& batch, Reply& reply, bool at_once) {
    wire::Headers headers = qp_.new_headers(reply.next);
    headers.syndrome = wire::syndrome::ack;
    headers.msn = reply.msn;
    const bool last = reply.next + 1 == reply.stop;
    if (reply.is_atomic) {
        headers.opcode = wire::opcode(wire::Service::rc, Operation::atomic_acknowledge);
        headers.operand = reply.value;
        batch.add(qp_, qp_.header_template, headers, 0);
    } else {
        const Operation opening = last ? Operation::read_response_only : Operation::read_response_first;
        const Operation continuing = last ? Operation::read_response_last : Operation::read_response_middle;
        headers.opcode = wire::opcode(wire::Service::rc, reply.begun ? continuing : opening);
        const u32 size = std::min(reply.remaining, qp_.mtu());
        mem::MrCursor place;
        // The MR may have gone since the request came.
        if (size != 0) {
            const queue::Range range{reply.rkey, reply.value, size};
            if (const QpError error = qp_.adapter.keys.check(qp_.accessor(), range, abi::access::remote_read, place))
                return error;
        }
        const bool is_there = qp_.read(place, batch.add(qp_, qp_.header_template, headers, size), 0, size);
        if ((at_once && !qp_.engine().copier.finish()) || !is_there) return {Cause::memory_fault};
        reply.value += size;
        reply.remaining -= size;
    }
    reply.begun = true;
    reply.next += 1;
    if (reply.next == reply.end) reply.answered = true;
    return {};
}

}  // namespace pvroce::roce
