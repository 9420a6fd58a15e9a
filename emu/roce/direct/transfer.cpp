#include "emu/roce/direct/transfer.hpp"

#include "emu/roce/direct/lending.hpp"
#include "emu/roce/requester/fetch.hpp"
#include "emu/roce/requester/recovery.hpp"
#include "emu/roce/requester/segment.hpp"
#include "emu/roce/responder/responder.hpp"

namespace pvroce::roce::direct {
namespace {

// A batch holds requests of one kind, so that all of its bytes come from one client and go to the other.
enum class Kind : u8 { push, read, other };

Kind kind_of(const queue::Opcode& opcode) {
    return opcode.sges == queue::Sges::gather           ? Kind::push
           : opcode.operation == queue::Operation::read ? Kind::read
                                                        : Kind::other;
}

Kind kind_at(const QueuePair& qp, u32 index) {
    return kind_of(queue::opcode_of(load_once<u32>(qp.sq.slot(index) + offsetof(abi::SendWqe, opcode))));
}

queue::Request request_for(const QueuePair& peer, const DirectBatch::Segment& segment) {
    // Only a message's last packet says that it has immediate data.
    const u32 plain = segment.opcode->operation == queue::Operation::send ? PVRDMA_WR_SEND : PVRDMA_WR_RDMA_WRITE;
    return {.opcode = segment.is_last ? *segment.opcode : queue::opcode_of(plain),
            .is_first = segment.offset == 0,
            .is_last = segment.is_last,
            .solicited = segment.solicited,
            .remote = segment.remote,
            .payload = segment.payload,
            .word = segment.word,
            .source_qp = peer.attributes.dest_qpn};
}

void add_to(queue::Totals& totals, const DirectBatch::Segment& segment, u32 mtu) {
    totals.add(*segment.opcode, static_cast<u32>(segment.payload.size()), std::countr_zero(mtu), segment.offset == 0,
               segment.is_last);
}

// How far a batch has got at the peer.
struct Progress {
    void accept(const DirectBatch::Segment& segment, u32 mtu) {
        add_to(totals, segment, mtu);
        ++accepted;
    }

    void refuse(const DirectBatch::Segment& segment, const queue::Refusal& reason) {
        refusal = reason;
        refusal->error.work = seen_by_responder(segment.opcode->work);
    }

    // Segments that have landed, and after those, segments that the executor has taken.
    u32 accepted = 0;
    u32 executed = 0;
    queue::Totals totals{};
    // A copy or an invalidation has failed at the peer. That may have completed a receive, so frames cannot try again.
    std::optional<queue::Refusal> refusal;
};

// Once the executor's copier has run.
void finish_pushes(QueuePair& peer, queue::Executor& executor, const DirectBatch& batch, Progress& progress) {
    while (progress.accepted != progress.executed && peer.state() != abi::QpState::error) {
        const DirectBatch::Segment& segment = batch.segments[progress.accepted];
        if (const queue::Refusal* const refusal = executor.finish(peer.target, request_for(peer, segment))) {
            progress.refuse(segment, *refusal);
            break;
        }
        progress.accept(segment, peer.mtu());
    }
    executor.end_batch();
}

void tell_responder(QueuePair& peer, Progress& progress) {
    count_as_responder(peer, std::exchange(progress.totals, {}));
    if (progress.accepted != 0) peer.responder.nak_sent = false;
    if (progress.refusal) responder::reject(peer, *progress.refusal);
}

class Transfer {
public:
    Transfer(QueuePair& qp, QueuePair& peer, Kind kind, bool stages)
        : qp_{qp},
          peer_{peer},
          environment_{qp.environment()},
          executor_{qp.executor()},
          batch_{environment_.direct_batch()},
          first_{qp.requester.snd_nxt},
          kind_{kind},
          stages_{stages} {}

    enum class Outcome : u8 { progress, declined, needs_staging };

    Outcome run(u32 budget) {
        collect(budget);
        QueuePair& source = kind_ == Kind::read ? peer_ : qp_;
        if (!environment_.run_copies()) return leave_blocked(source, {}), settle(0, 0), Outcome::progress;
        const bool is_fetched = executor_.copier.is_idle() || executor_.copier.copied() == executor_.copier.queued();
        uses_system_calls_ = !executor_.copier.is_idle();
        // A bad request has failed, and stopped the queue.
        if (qp_.state() != abi::QpState::rts) return executor_.end_batch(), Outcome::progress;
        // Until its end, a batch that is not staged holds the keys that its payloads were found by. A staged one lets
        // go now, because its next copy can block, and whoever revoked such a key would have to wait for that.
        if (stages_ || count_ == 0) executor_.end_batch();
        if (is_fetched) kind_ == Kind::read ? store_responses() : push();
        if (environment_.blocked_copy) return Outcome::progress;
        qp_.stages_direct_copies = needs_staging_ || uses_system_calls_;
        const bool has_refusal = progress_.refusal.has_value();
        count_as_requester(qp_, progress_.totals);
        tell_responder(peer_, progress_);
        // On RC, a NAK is on its way for the segment that was refused.
        const u32 sent = progress_.accepted + (has_refusal ? 1 : 0);
        settle(qp_.type == abi::QpType::rc ? progress_.accepted : sent, sent);
        if (progress_.accepted != 0 || has_refusal) return Outcome::progress;
        return needs_staging_ ? Outcome::needs_staging : Outcome::declined;
    }

private:
    void collect(u32 budget) {
        requester::State& state = qp_.requester;
        const u32 most_bytes = budget * (DirectBatch::most_bytes / tunables::burst);
        for (u32 bytes = 0; count_ < budget && bytes + qp_.mtu() <= most_bytes;) {
            if (state.sending == state.fetched) {
                if (requester::fetchable(qp_) == 0 || !requester::read_next(qp_)) break;
                const queue::Opcode& opcode = state.in_flight->sending.request.opcode();
                if (kind_of(opcode) != kind_ || !requester::start(qp_, opcode, qp_.type, false)) break;
            }
            const requester::InFlightWqe& wqe = (*state.in_flight)[state.sending];
            if (kind_of(wqe.opcode()) != kind_ || requester::fetch_again(qp_, state.in_flight->sending, state.sending))
                break;
            DirectBatch::Segment& segment = batch_.segments[count_];
            if (!describe(segment, wqe, (most_bytes - bytes) & ~(qp_.mtu() - 1))) break;
            ++count_;
            bytes += static_cast<u32>(segment.payload.size());
            segment.end = state.snd_nxt += qp_.packets_for(static_cast<u32>(segment.payload.size()));
            if (segment.is_last) ++state.sending;
            // An invalidation lets go of every key that the batch holds.
            if (segment.opcode->word == queue::Word::invalidate) break;
        }
    }

    bool describe(DirectBatch::Segment& segment, const requester::InFlightWqe& wqe, u32 most_bytes) {
        const requester::State& state = qp_.requester;
        const queue::SendRequest& request = state.in_flight->sending.request;
        const abi::SendWqe& posted = request.wqe;
        segment.opcode = &wqe.opcode();
        segment.index = state.sending;
        segment.offset = static_cast<u32>(state.snd_nxt - wqe.first) * qp_.mtu();
        segment.remote = {Key{posted.wr.rdma.rkey}, posted.wr.rdma.remote_addr, wqe.length};
        segment.solicited = request.has(abi::send_flag::solicited);
        segment.word = segment.opcode->word == queue::Word::invalidate ? posted.ex.invalidate_rkey
                                                                       : swap_bytes(posted.ex.imm_data);
        const u32 left = wqe.length - segment.offset;
        if (!find_payload(segment, request, std::min(left, most_bytes))) return false;
        segment.is_last = segment.payload.size() == left;
        return true;
    }

    // Gives the segment `size` bytes, or fewer whole packets.
    bool find_payload(DirectBatch::Segment& segment, const queue::SendRequest& request, u32 size) {
        const Key rkey = segment.remote.key;
        const u64 address = segment.remote.address + segment.offset;
        if (size == 0) return segment.payload = {}, true;
        if (!stages_) {
            const std::optional<mem::Extent> source =
                kind_ == Kind::read ? executor_.locate(peer_.target, {rkey, address, size}, abi::access::remote_read)
                                    : executor_.locate(qp_.target, request, segment.offset, size);
            if (!source) return false;
            if (source->data == nullptr) return needs_staging_ = true, false;
            if (source->length == size || source->length >= qp_.mtu()) {
                segment.payload = {source->data, source->length == size ? size : source->length & ~u64{qp_.mtu() - 1}};
                return true;
            }
            // This packet's bytes lie in several places.
            size = std::min(size, qp_.mtu());
        }
        const Bytes staged{&batch_.staging[staged_], size};
        const bool is_fetched =
            kind_ == Kind::read ? executor_.read(peer_.target, rkey, address, staged, copy_short) == nullptr
                                : executor_.gather(qp_.target, request, segment.offset, staged, copy_short) == nullptr;
        if (!stages_ && !executor_.copier.is_idle()) {
            // Running the copier would let go of the keys of the segments before this one.
            count_ = 0;
            executor_.end_batch();
            return needs_staging_ = true, false;
        }
        staged_ += size;
        segment.payload = staged;
        return is_fetched;
    }

    // A copy by system call can block. If it read from the other client's memory, that client would have to wait too.
    // So such a copy takes only staged bytes.
    // This stages the segment and ends the batch with it, for a second attempt at once. The first may have filled part
    // of an SRQ's receive, which must not go to another message.
    bool restage_if_queued() {
        if (stages_ || executor_.pending() == 0) return false;
        ConstBytes& payload = batch_.segments[progress_.executed].payload;
        std::memmove(batch_.staging.data(), payload.data(), payload.size());
        payload = {batch_.staging.data(), payload.size()};
        count_ = progress_.executed + 1;
        executor_.end_batch();
        return stages_ = needs_staging_ = true;
    }

    void push() {
        while (progress_.executed != count_ && peer_.state() != abi::QpState::error &&
               (executor_.pending() == 0 || executor_.takes_request())) {
            const DirectBatch::Segment& segment = batch_.segments[progress_.executed];
            if (const queue::Refusal* const refusal = executor_.attempt(peer_.target, request_for(peer_, segment))) {
                if (refusal->receive_status != PVRDMA_WC_SUCCESS) progress_.refuse(segment, *refusal);
                break;
            }
            if (restage_if_queued()) continue;
            ++progress_.executed;
            if (executor_.pending() == 0) progress_.accept(segment, qp_.mtu());
        }
        uses_system_calls_ |= executor_.pending() != 0;
        environment_.run_copies() ? finish_pushes(peer_, executor_, batch_, progress_) : leave_pushes_blocked();
    }

    // The pending segments count as sent. The peer acknowledges them with a frame once they have landed.
    void leave_pushes_blocked() {
        queue::Totals sent{};
        for (u32 index = 0; index != progress_.executed; ++index) add_to(sent, batch_.segments[index], qp_.mtu());
        count_as_requester(qp_, sent);
        tell_responder(peer_, progress_);
        leave_blocked(peer_, [&peer = peer_, &batch = batch_, progress = progress_](queue::Executor& executor) mutable {
            finish_pushes(peer, executor, batch, progress);
            if (peer.type == abi::QpType::rc) responder::schedule_ack(peer, wire::syndrome::ack);
            tell_responder(peer, progress);
        });
        settle(qp_.type == abi::QpType::rc ? progress_.accepted : progress_.executed, progress_.executed);
    }

    void store_responses() {
        requester::InFlightTable* const table = qp_.requester.in_flight.get();
        while (progress_.executed != count_ && (executor_.pending() == 0 || executor_.takes_response())) {
            const DirectBatch::Segment& segment = batch_.segments[progress_.executed];
            if (requester::fetch_again(qp_, table->reading, segment.index) ||
                executor_.store_response(qp_.target, table->reading.request.sges, segment.offset, segment.payload) !=
                    nullptr) {
                break;
            }
            if (restage_if_queued()) continue;
            ++progress_.executed;
            if (executor_.pending() == 0) progress_.accept(segment, qp_.mtu());
        }
        uses_system_calls_ |= executor_.pending() != 0;
        // A READ can be carried out again, so nothing of a blocked batch has to be remembered.
        if (!environment_.run_copies()) return leave_blocked(qp_, {}), settle(0, 0);
        while (progress_.accepted != progress_.executed && executor_.finish_response())
            progress_.accept(batch_.segments[progress_.accepted], qp_.mtu());
        executor_.end_batch();
    }

    // The copy waits for a page of this QP's client, and keeps the batch.
    void leave_blocked(QueuePair& owner, std::function<void(queue::Executor&)> finish) {
        environment_.blocked_transfer = {&owner, environment_.take_direct_batch(), std::move(finish)};
    }

    // That many segments have been acknowledged, and that many count as sent.
    void settle(u32 acknowledged, u32 sent) {
        requester::State& state = qp_.requester;
        if (!state.in_flight) return;
        const auto end_of = [this](u32 count) { return count == 0 ? first_ : batch_.segments[count - 1].end; };
        requester::seek(qp_, end_of(sent));
        state.snd_max = state.snd_nxt;
        state.ack_requested = true;
        environment_.direct_packets += sent + static_cast<u32>(state.snd_nxt - first_);
        requester::acknowledge(qp_, end_of(acknowledged));
        if (acknowledged != sent && state.in_flight) requester::restart_timers(qp_);
        requester::retire_finished(qp_);
    }

    QueuePair& qp_;
    QueuePair& peer_;
    Environment& environment_;
    queue::Executor& executor_;
    DirectBatch& batch_;
    const Psn first_;
    const Kind kind_;
    // Whether every payload is copied to the staging buffer first.
    bool stages_;
    u32 count_ = 0;
    u32 staged_ = 0;
    bool needs_staging_ = false;
    bool uses_system_calls_ = false;
    Progress progress_;
};

}  // namespace

bool transmit(QueuePair& qp, TxBatch& batch, u32 budget) {
    const requester::State& state = qp.requester;
    const requester::Recovery& recovery = state.recovery;
    const bool is_recovering = state.snd_nxt != state.snd_max || recovery.one_packet_only ||
                               recovery.probe_packets_due != 0 || recovery.rnr_until != never;
    QueuePair* const peer = !is_recovering && qp.has_unsent() ? reachable_peer(qp) : nullptr;
    if (peer == nullptr) return requester::transmit(qp, batch, budget);

    const Kind kind = state.sending != state.fetched ? kind_of((*state.in_flight)[state.sending].opcode())
                                                     : kind_at(qp, state.fetched);
    if (kind == Kind::other) {
        u32 others = 1;
        while (others < std::min(budget, qp.sq.tail - state.sending) && kind_at(qp, state.sending + others) == kind)
            ++others;
        return requester::transmit(qp, batch, others);
    }
    if (kind == Kind::read && (granted_access(terms_of(qp), terms_of(*peer)) & abi::access::remote_read) == 0)
        return requester::transmit(qp, batch, budget);
    if (state.snd_una != state.snd_nxt) {
        // Frames that are on their way have to arrive first. A message's last one draws an ACK, which schedules the QP.
        if (state.sending == state.fetched) return false;
        const requester::InFlightWqe& wqe = (*state.in_flight)[state.sending];
        return wqe.first != state.snd_nxt && kind == Kind::push &&
               requester::transmit(qp, batch, std::min(budget, static_cast<u32>(wqe.end() - state.snd_nxt)));
    }
    catch_up(*peer);
    if (peer->responder.epsn != state.snd_nxt) return requester::transmit(qp, batch, budget);

    using Outcome = Transfer::Outcome;
    Outcome outcome = Transfer{qp, *peer, kind, qp.stages_direct_copies}.run(budget);
    if (outcome == Outcome::needs_staging) outcome = Transfer{qp, *peer, kind, true}.run(budget);
    return outcome == Outcome::progress || requester::transmit(qp, batch, budget);
}

}  // namespace pvroce::roce::direct
