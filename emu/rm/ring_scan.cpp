#include "emu/rm/ring_scan.hpp"

#include "emu/rm/this_core.hpp"

namespace pvroce::rm {
namespace {

// So that a guest with very many QPs does not lengthen the turns of the others.
constexpr std::size_t qps_per_step = 128;
constexpr Duration shortest_interval = std::chrono::microseconds{8};
constexpr Duration longest_interval = std::chrono::milliseconds{1};

bool has_posts(const Qp& qp) {
    // An invalid ring index counts as a post, so that the QP is woken and fails. Once it has failed, it does not.
    if (!qp.has_status(abi::qp_status::sq_no_notify) && qp.sq.has_pending(qp.state() != abi::QpState::error))
        return true;
    if (!qp.has_status(abi::qp_status::rq_needs_doorbell)) return false;
    return qp.srq != nullptr && qp.srq->needs_doorbell ? qp.srq->queue.has_pending(false) : qp.rq.has_pending(false);
}

// A program arms a CQ and polls it by writing the same doorbell word, so the device may never see the arm, and cannot
// know whether the program sleeps. It therefore notifies whenever entries have lain unread for an interval. The
// interval grows for a program that polls, and shrinks for one that does not.
void notify_if_unread(Cq& cq, Time now) {
    if (!cq.moderation || cq.ring.head == cq.ring.tail) return;
    Cq::Moderation& moderation = *cq.moderation;
    if (moderation.due == never) {
        moderation.due = now + std::max(moderation.interval, shortest_interval);
        moderation.awaited = cq.ring.tail;
    }
    if (now < moderation.due) return;
    moderation.due = never;
    (void)cq.ring.refresh_head();
    const auto is_past = [](u32 count, u32 other) { return static_cast<std::int32_t>(count - other) > 0; };
    const bool is_new = is_past(moderation.awaited, moderation.notified);
    if (!is_past(moderation.awaited, cq.ring.head)) {
        if (is_new) moderation.notified = moderation.awaited;
        moderation.interval = std::clamp(2 * moderation.interval, shortest_interval, longest_interval);
    } else if (is_new || cq.ring.head != moderation.head_when_notified) {
        // A program that has read only some of the entries may have gone back to sleep.
        moderation.notified = cq.ring.tail;
        moderation.head_when_notified = cq.ring.head;
        moderation.interval /= 4;
        cq.events->notify_cq(cq.handle, cq.channel);
    }
}

}  // namespace

void RingScan::add(Qp& qp) {
    PVROCE_ASSERT(is_on_core(qp.core));
    if (!covers(qp)) return;
    qp.scan_position = static_cast<u32>(qps_.size());
    qps_.push_back(&qp);
}

void RingScan::remove(Qp& qp) {
    PVROCE_ASSERT(is_on_core(qp.core));
    if (!covers(qp)) return;
    (qps_[qp.scan_position] = qps_.back())->scan_position = qp.scan_position;
    qps_.pop_back();
}

bool RingScan::step(Time now) {
    if (next_ >= qps_.size()) next_ = 0;
    for (const std::size_t end = std::min(next_ + qps_per_step, qps_.size()); next_ < end; ++next_) {
        Qp& qp = *qps_[next_];
        PVROCE_ASSERT(is_on_core(qp.core));
        if (has_posts(qp)) qp.wake();
        notify_if_unread(*qp.send_cq, now);
        notify_if_unread(*qp.recv_cq, now);
    }
    return next_ < qps_.size();
}

}  // namespace pvroce::rm
