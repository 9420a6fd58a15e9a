#include "emu/roce/congestion.hpp"

#include "emu/roce/queue_pair.hpp"

namespace pvroce::roce::congestion {

[[gnu::noinline]] void on_ecn_mark(QueuePair& qp, bool is_response) {
    // Responses come only as fast as they are asked for. Their sender is told only if its rate should fall too.
    if (is_response && !qp.requester.window.on_ecn(qp.requester.unacknowledged(), qp.requester.round_trip)) return;
    Environment& environment = qp.environment();
    if (environment.now < qp.congestion.next_cnp_at) return;
    qp.congestion.next_cnp_at = environment.now + tunables::dcqcn::notification_interval;
    qp.congestion.owes_cnp = true;
    environment.acks_due.push(qp);
}

[[gnu::noinline]] void on_cnp(QueuePair& qp) {
    qp.observer.on_cnp_received();
    if (qp.requester.window.on_ecn(qp.requester.unacknowledged(), qp.requester.round_trip))
        qp.congestion.rate.cut(qp.environment().now, qp.mtu());
}

void send_cnp(QueuePair& qp, TxBatch& batch) {
    qp.congestion.owes_cnp = false;
    wire::Headers headers = qp.new_headers({});
    headers.opcode = wire::cnp_opcode;
    batch.add(qp, qp.header_template, headers, 0);
    qp.observer.on_cnp_sent();
}

u32 allowance(QueuePair& qp, u32 budget) {
    State& state = qp.congestion;
    const u32 allowed = state.rate.allowance(qp.environment().now, qp.mtu());
    if (allowed == 0) {
        state.resume_at = state.rate.next_send();
        qp.set_timer();
        return 0;
    }
    // With room for only one packet, responses would shut requests out.
    const u32 least = qp.responder.has_output() && qp.has_unsent() ? 2 : 1;
    return std::min(budget, std::max(allowed, least));
}

}  // namespace pvroce::roce::congestion
