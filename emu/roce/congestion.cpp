// A QP's part in DCQCN: it answers ECN marks with CNPs, and keeps to the rate that its peer's CNPs leave it.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {

void QueuePair::on_congestion_mark(bool on_response) {
    // Responses come only as fast as they are asked for.
    if (on_response) requester.heed_congestion();
    const Time now = engine().now();
    if (now < next_cnp_at_) return;
    next_cnp_at_ = now + tunables::dcqcn::notification_interval;
    owes_cnp_ = true;
    engine().schedule_answer(*this);
}

void QueuePair::on_cnp() {
    traffic().cnps_received += 1;
    requester.heed_congestion();
    rate_control.cut(engine().now(), mtu());
}

void QueuePair::answer(TxBatch& batch) {
    if (std::exchange(owes_cnp_, false)) {
        wire::Headers headers = new_headers({});
        headers.opcode = wire::cnp_opcode;
        batch.add(*this, header_template, headers, 0);
        traffic().cnps_sent += 1;
    }
    responder.transmit(batch, 0);
}

bool QueuePair::serve_at_rate(TxBatch& batch, u32 budget) {
    if (state() == abi::QpState::error) return serve(batch, budget);
    const u32 allowance = rate_control.allowance(engine().now(), mtu());
    if (allowance == 0) {
        resume_at_ = rate_control.next_send();
        engine().arm(*this);
        return false;
    }
    // With room for only one packet, responses would shut requests out.
    const u32 least = responder.has_output() && requester.has_unsent() ? 2 : 1;
    const u32 mark = batch.size();
    const bool again = serve(batch, std::min(budget, std::max(allowance, least)));
    for (const TxBatch::Frame& frame : batch.frames().subspan(mark)) rate_control.charge(frame.descriptor.size);
    return again;
}

void QueuePair::expire() {
    const Time now = engine().now();
    if (resume_at_ <= now) {
        resume_at_ = never;
        schedule();
    }
    // A resend after a timeout does not wait for the rate, which may date from before the path went silent.
    if (requester.expire()) rate_control.forgive(now);
}

void QueuePair::on_backlog_report(bool waiting) {
    if (requester.on_backlog_report(waiting)) rate_control.forgive(engine().now());
}

}  // namespace pvroce::roce
