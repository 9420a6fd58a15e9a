// Requests that arrive on a connected QP.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {

namespace syndrome = wire::syndrome;
namespace trait = wire::trait;
using wire::Kind;

void Responder::reset() {
    expected_ = {};
    msn_ = oldest_ = unsent_ = reply_count_ = 0;
    syndrome_.reset();
    nak_sent_ = has_receive_ = false;
    message_ = Kind::invalid;
}

void Responder::save(Checkpoint& checkpoint) const {
    checkpoint.expected = expected_;
    checkpoint.msn = msn_;
    checkpoint.reply_count = reply_count_;
    checkpoint.has_receive = has_receive_;
    checkpoint.receive_id = receive_.wr_id;
}

void Responder::restore(const Checkpoint& checkpoint) {
    expected_ = checkpoint.expected;
    msn_ = checkpoint.msn;
    // All that it knew of have been dropped if the QP has failed since.
    if (checkpoint.reply_count - oldest_ <= reply_count_ - oldest_) reply_count_ = checkpoint.reply_count;
    has_receive_ = checkpoint.has_receive;
    receive_.wr_id = checkpoint.receive_id;
    // Whatever was due spoke of later packets.
    if (qp_.type == abi::QpType::rc) answer(syndrome::ack);
}

void Responder::fail_copy(Target target) {
    const QpError error{Cause::memory_fault};
    if (target == Target::receive) fail_receive(PVRDMA_WC_LOC_PROT_ERR, error.cause);
    if (qp_.is_datagram()) return qp_.report(error);
    reject({error.during(target == Target::receive ? Work::receive : Work::peers_write), syndrome::operational_error});
}

void Responder::receive(const wire::Packet& packet) {
    if (!is_in_sequence(packet)) return;
    if (const Rejection rejection = carry_out(packet)) {
        const Kind kind = packet.headers.info().kind;
        const Work work = kind == Kind::send    ? Work::receive
                          : kind == Kind::write ? Work::peers_write
                          : kind == Kind::read  ? Work::peers_read
                                                : Work::peers_atomic;
        return reject({rejection.error.cause == Cause::no_receive ? rejection.error : rejection.error.during(work),
                       rejection.syndrome});
    }

    const wire::Headers& headers = packet.headers;
    const wire::OpcodeInfo info = headers.info();
    expected_ += info.kind == Kind::read ? qp_.packets_for(headers.length) : 1;
    message_ = info.has(trait::last) ? Kind::invalid : info.kind;
    if (info.has(trait::last)) ++msn_;
    // A NAK that is still unsent would now name the wrong packet.
    if (std::exchange(nak_sent_, false) && syndrome_) syndrome_ = syndrome::ack;
    if (headers.ack_request && info.carries_payload() && qp_.type == abi::QpType::rc) answer(syndrome::ack);
}

bool Responder::is_in_sequence(const wire::Packet& packet) {
    const wire::Headers& headers = packet.headers;
    const auto out_of_sequence = [&]() -> QpError {
        return {Cause::out_of_sequence, {headers.psn.value(), 0, 0, expected_.value()}};
    };
    if (qp_.type == abi::QpType::uc) {
        // UC gives up on a message with a gap, and picks up again at the start of the next.
        if (headers.psn != expected_) qp_.report(out_of_sequence());
        if (headers.psn != expected_ || headers.info().has(trait::first)) message_ = Kind::invalid;
        if (headers.info().has(trait::first)) expected_ = headers.psn;
        return headers.info().has(trait::first) || message_ != Kind::invalid;
    }
    if (headers.psn == expected_) return true;
    if (headers.psn < expected_) {
        qp_.traffic().duplicates += 1;
        // Before the first message, there is nothing for it to be a copy of.
        if (msn_ == 0 && message_ == Kind::invalid) qp_.report(out_of_sequence());
        if (!headers.info().carries_payload()) {
            repeat_reply(headers);
        } else if (!syndrome_) {
            answer(syndrome::ack);
        }
    } else if (!std::exchange(nak_sent_, true)) {
        qp_.report(out_of_sequence());
        answer(syndrome::sequence_error);
    }
    return false;
}

Responder::Rejection Responder::carry_out(const wire::Packet& packet) {
    const wire::OpcodeInfo info = packet.headers.info();
    if (message_ != (info.has(trait::first) ? Kind::invalid : info.kind)) {
        return {{Cause::bad_opcode_sequence, {packet.headers.opcode}}, syndrome::invalid_request};
    }
    const u64 size = packet.payload.size();
    if (info.has(trait::last) ? size > qp_.mtu() : size != qp_.mtu()) {
        return {{Cause::bad_payload_length, {size, qp_.mtu()}}, syndrome::invalid_request};
    }
    if (info.has(trait::first)) received_ = 0;
    switch (info.kind) {
    case Kind::send: return on_send(packet);
    case Kind::write: return on_write(packet);
    case Kind::read: return on_read(packet.headers);
    default: return on_atomic(packet.headers);
    }
}

Responder::Rejection Responder::on_send(const wire::Packet& packet) {
    const wire::Headers& headers = packet.headers;
    if (const QpError error = take_receive()) return {error, syndrome::operational_error};
    const u64 length = received_ + packet.payload.size();
    if (length > std::min<u64>(receive_.sges.length, abi::limits::message_bytes)) {
        fail_receive(PVRDMA_WC_LOC_LEN_ERR, Cause::receive_too_short);
        return {{Cause::receive_too_short, {length, receive_.sges.length}}, syndrome::invalid_request};
    }
    qp_.engine().note_checkpoint(qp_, Target::receive);
    if (const QpError error = fill_receive(received_, packet.payload)) {
        fail_receive(PVRDMA_WC_LOC_PROT_ERR, error.cause);
        return {error, syndrome::operational_error};
    }
    received_ = static_cast<u32>(length);
    if (!headers.info().has(trait::last)) return {};

    if (headers.info().has(trait::invalidate)) {
        // An invalidation cannot be taken back.
        if (!qp_.engine().copier.drain()) return {{Cause::memory_fault}, syndrome::operational_error};
        if (const QpError error = qp_.adapter.keys.invalidate(qp_.accessor(), Key{headers.immediate})) {
            fail_receive(PVRDMA_WC_LOC_ACCESS_ERR, error.cause);
            return {error, syndrome::access_error};
        }
    }
    complete_receive(qp_.new_completion(receive_.wr_id, PVRDMA_WC_RECV), headers);
    return {};
}

Responder::Rejection Responder::on_write(const wire::Packet& packet) {
    const wire::Headers& headers = packet.headers;
    const bool has_immediate = headers.info().has(trait::immediate);
    mem::MrCursor place;
    if (const Rejection rejection = admit_write(packet, place)) {
        const bool lacks_access =
            rejection.syndrome == syndrome::access_error || rejection.error.cause == Cause::operation_not_enabled;
        // The receive that the WRITE would have used says why it was refused. On UC it is kept for the next message.
        if (has_immediate && lacks_access && qp_.type == abi::QpType::rc && !take_receive())
            fail_receive(PVRDMA_WC_LOC_ACCESS_ERR, rejection.error.cause);
        return rejection;
    }
    if (has_immediate) {
        if (const QpError error = take_receive()) return {error, syndrome::operational_error};
    }
    qp_.engine().note_checkpoint(qp_, Target::write);
    // A UC QP outlives a failed copy and keeps its receive, whose SGEs no checkpoint holds.
    const bool keeps_receive = has_receive_ && qp_.type == abi::QpType::uc;
    if (!place_write(place, packet.payload) || (keeps_receive && !qp_.engine().copier.drain()))
        return {{Cause::memory_fault}, syndrome::operational_error};
    received_ += static_cast<u32>(packet.payload.size());
    if (has_immediate) complete_receive(qp_.new_completion(receive_.wr_id, PVRDMA_WC_RECV_RDMA_WITH_IMM), headers);
    return {};
}

// `place` is where the bytes that are still to be stored begin.
Responder::Rejection Responder::admit_write(const wire::Packet& packet, mem::MrCursor& place) {
    const wire::Headers& headers = packet.headers;
    const wire::OpcodeInfo info = headers.info();
    const auto size = static_cast<u32>(packet.payload.size());
    if (info.has(trait::first)) {
        // The whole range is checked now, so that a refused WRITE changes nothing.
        if (const Rejection rejection = check_access(headers, headers.length, abi::access::remote_write, place)) {
            return rejection;
        }
        write_address_ = headers.address;
        write_key_ = headers.rkey;
        write_length_ = headers.length;
        early_tail_size_ = 0;
    }
    const u32 remaining = write_length_ - received_;
    if (info.has(trait::last) ? size != remaining : size >= remaining) {
        return {{Cause::bad_payload_length, {size, qp_.mtu()}}, syndrome::invalid_request};
    }
    if (info.has(trait::first)) return {};
    const queue::Range range{write_key_, write_address_ + received_ - early_tail_size_, size + early_tail_size_};
    return {qp_.adapter.keys.check(qp_.accessor(), range, abi::access::remote_write, place), syndrome::access_error};
}

bool Responder::place_write(mem::MrCursor place, ConstBytes payload) {
    mem::Copier& copier = qp_.engine().copier;
    if (early_tail_size_ != 0) {
        std::ranges::copy(payload, &tail_[early_tail_size_]);
        // At once, because the next WRITE may need the buffer.
        return copier.write_tail_last(place, {tail_.data(), early_tail_size_ + payload.size()}) && copier.drain();
    }
    const u64 remaining = write_length_ - received_;
    if (remaining == payload.size()) return copier.write_tail_last(place, payload);
    // A word of the tail that is split between two packets waits for its other part.
    const u64 before_tail = remaining - mem::tail_size(place.position, remaining);
    if (before_tail >= payload.size()) return copier.write(place, payload);
    early_tail_size_ = static_cast<u8>(payload.size() - before_tail);
    std::ranges::copy(payload.subspan(before_tail), tail_.begin());
    return copier.write(place, payload.first(before_tail));
}

Responder::Rejection Responder::on_read(const wire::Headers& headers) {
    mem::MrCursor place;
    if (const Rejection rejection = check_access(headers, headers.length, abi::access::remote_read, place))
        return rejection;
    if (const Rejection rejection = make_room_for_reply()) return rejection;
    const Psn end = headers.psn + qp_.packets_for(headers.length);
    add_reply({headers.psn, end, headers.psn, end, headers.address, headers.rkey, headers.length, msn_ + 1, false,
               false, false});
    return {};
}

Responder::Rejection Responder::on_atomic(const wire::Headers& headers) {
    const Rejection misaligned{{Cause::misaligned_atomic, {headers.address}}, syndrome::invalid_request};
    if (headers.address % sizeof(u64) != 0) return misaligned;
    mem::MrCursor place;
    if (const Rejection rejection = check_access(headers, sizeof(u64), abi::access::remote_atomic, place))
        return rejection;
    if (place.position % sizeof(u64) != 0) return misaligned;
    if (const Rejection rejection = make_room_for_reply()) return rejection;
    const bool is_swap = wire::operation_of(headers.opcode) == wire::Operation::compare_swap;
    const auto original =
        qp_.engine().copier.atomic(place, {is_swap, headers.operand, headers.compare}, qp_.adapter.atomic_locks);
    if (!original) return {{Cause::memory_fault}, syndrome::operational_error};
    add_reply(
        {headers.psn, headers.psn + 1, headers.psn, headers.psn + 1, *original, {}, 0, msn_ + 1, true, false, false});
    return {};
}

Responder::Rejection Responder::check_access(const wire::Headers& headers, u32 length, u32 access,
                                             mem::MrCursor& place) const {
    if ((qp_.attributes.access & access) == 0)
        return {{Cause::operation_not_enabled, {0, access}}, syndrome::invalid_request};
    if (length > abi::limits::message_bytes) {
        return {{Cause::bad_length, {length, abi::limits::message_bytes}}, syndrome::invalid_request};
    }
    // An empty range needs no key.
    if (length == 0) return {};
    return {qp_.adapter.keys.check(qp_.accessor(), {headers.rkey, headers.address, length}, access, place),
            syndrome::access_error};
}

void Responder::reject(const Rejection& rejection) {
    // An earlier copy that has failed comes first, and is dealt with when the run ends.
    if (!qp_.engine().copier.drain()) return;
    const Cause cause = rejection.error.cause;
    qp_.report(rejection.error);
    if (qp_.type == abi::QpType::uc) {
        // The QP outlives a bad message, unless that has already failed a receive.
        message_ = Kind::invalid;
        if (cause == Cause::no_receive) qp_.client->explain(qp_.number, {Cause::lost_datagram});
    } else if (cause == Cause::no_receive) {
        nak_sent_ = true;
        answer(syndrome::rnr_nak | qp_.attributes.min_rnr_timer);
    } else {
        answer(rejection.syndrome);
        const bool is_access = rejection.syndrome == syndrome::access_error;
        const bool is_request = rejection.syndrome == syndrome::invalid_request;
        qp_.enter_error_in_order(is_access    ? abi::Event::qp_access_error
                                 : is_request ? abi::Event::qp_request_error
                                              : abi::Event::qp_fatal);
    }
}

}  // namespace pvroce::roce
