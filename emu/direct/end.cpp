#include "emu/direct/end.hpp"

namespace pvroce::direct {
namespace {

using abi::direct::Flow;
using abi::direct::SendState;

// A request that two looks in a row find unfinished is taken back. Each look takes the CPU from a program for a moment.
constexpr Duration look_interval = std::chrono::milliseconds{2};
constexpr u32 quiet_looks_before_rest = 50;
constexpr Duration first_retry = std::chrono::microseconds{20};

// On a grid, so that one wake-up serves all of a core's pairs.
Time next_look(Time now) { return now - now.time_since_epoch() % look_interval + look_interval; }

}  // namespace

// NOLINTNEXTLINE(readability-non-const-parameter): the header is written through `state_`.
End::End(std::shared_ptr<Pair> of_pair, u32 own_side, const queue::QpQueues& qp, u8* header, bool signal_all)
    : pair{std::move(of_pair)},
      side{own_side},
      qp_{qp},
      state_{*reinterpret_cast<SendState*>(header + SendState::offset)},
      signal_all_{signal_all} {
    state_.owner = SendState::daemon;
    qp.rq.share();
    qp.send_cq.library_keeps_entries = qp.recv_cq.library_keeps_entries = true;
}

bool End::claim_from_library() {
    u32 owner = state_.owner.load();
    const auto wanted = [&owner] {
        return (owner & SendState::library) != 0 ? owner | SendState::for_daemon : SendState::daemon;
    };
    // The library changes the word at most twice before it sees our bit, unless it is scribbling.
    for (u32 tries = 0; tries < 64; ++tries) {
        if (state_.owner.compare_exchange_strong(owner, wanted())) return (owner & SendState::library) == 0;
    }
    return false;
}

QpError End::take_send_queue(queue::CompletionWriter& completions, u32 mtu, bool stopping, Time now) {
    queue::WorkQueue& sq = qp_.sq;
    Flow& flow = pair->flow(side);
    const auto give_up = [&](u32 bad_count) {
        hold_ = Hold::whole;
        pair->set_lent(side, false);
        return QpError{Cause::bad_ring_index, {bad_count, sq.depth()}};
    };
    if (hold_ == Hold::lent) {
        if (!claim_from_library()) return look_at = std::min(look_at, next_look(now)), QpError{};
        hold_ = Hold::but_for_ring;
        retry_after_ = first_retry;
        sq.head = sq.tail = state_.head;
        done_ = state_.done;
        started_ = state_.started;
        pushed_ = state_.pushed;
        if (const QpError error = sq.refresh_tail()) return give_up(static_cast<u32>(error.values[0]));
        if (started_ - sq.head > sq.tail - sq.head || done_ - sq.head > started_ - sq.head) return give_up(started_);
    }
    look_at = never;
    const u32 oldest = pushed_ - (started_ - done_);
    u32 placed = pushed_;
    bool is_placing = false;
    if (started_ != done_) {
        u64 claim = flow.claim.load();
        is_placing = (claim & Flow::is_placing) != 0 || !flow.claim.compare_exchange_strong(claim, u64{pushed_} * 2);
        placed = static_cast<u32>(claim / 2);
        // A receiver says what it has placed before it lets go.
        if (is_placing) placed = oldest + std::max(static_cast<std::int32_t>(flow.placed - oldest), 0);
        if (placed - oldest > started_ - done_) return give_up(placed);
        // The next messages come to the daemon at once, until the receiver polls again.
        if (!is_placing && placed != pushed_) flow.needs_daemon = abi::cq_arm::any;
    }
    complete_until(completions, mtu, done_ + (placed - oldest));
    if (is_placing && !stopping && !pair->has_left(1 - side)) {
        look_at = now + std::exchange(retry_after_, std::min(2 * retry_after_, look_interval));
    } else {
        hold_ = Hold::whole;
        pair->set_lent(side, is_placing);
    }
    return {};
}

void End::complete_until(queue::CompletionWriter& completions, u32 mtu, u32 end) {
    queue::WorkQueue& sq = qp_.sq;
    queue::Totals totals{};
    for (queue::SendRequest request; sq.head != end;) {
        (void)sq.read(sq.head, request);
        const queue::Opcode& opcode = request.opcode();
        const auto length = static_cast<u32>(request.sges.length);
        if (sq.head == done_) {
            ++done_;
            totals.add(opcode, length, std::countr_zero(mtu));
            totals[abi::direct::receives] += opcode.takes_receive() ? 1 : 0;
        }
        completions.retire(sq);
        if (signal_all_ || request.has(abi::send_flag::signaled))
            completions.complete(qp_, qp_.send_cq, queue::send_cqe(request.wqe.wr_id, qp_.handle, opcode, length),
                                 false);
    }
    totals.add_to(pair->flow(side));
}

void End::lend_send_queue(Time now) {
    state_.head = state_.done = state_.started = head_seen_ = qp_.sq.head;
    state_.pushed = pushed_;
    hold_ = Hold::lent;
    pair->set_lent(side, true);
    had_requests_ = false;
    quiet_looks_ = 0;
    look_at = next_look(now);
    state_.owner = 0;
}

bool End::has_requests() const { return qp_.sq.shows_entries(); }

bool End::look(Time now) {
    look_at = never;
    if (hold_ != Hold::lent) return hold_ == Hold::but_for_ring;
    const u32 head = state_.head.load(std::memory_order_relaxed);
    const bool has_moved = std::exchange(head_seen_, head) != head;
    const bool has_waited = std::exchange(had_requests_, has_requests()) && !has_moved;
    if (has_waited) return true;
    quiet_looks_ = has_moved || had_requests_ ? 0 : quiet_looks_ + 1;
    u32 free = 0;
    // The library may have posted since we looked, and left its request to the timer.
    if (quiet_looks_ >= quiet_looks_before_rest && state_.owner.compare_exchange_strong(free, SendState::unwatched))
        return has_requests();
    look_at = next_look(now);
    return false;
}

}  // namespace pvroce::direct
