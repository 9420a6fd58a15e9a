// A QP's part in DCQCN: it answers ECN marks with CNPs, and keeps to the rate that its peer's CNPs leave it.
#pragma once

#include "emu/roce/rate_control.hpp"
#include "emu/roce/tx_batch.hpp"

namespace pvroce::roce::congestion {

struct State {
    RateControl rate;
    // When a QP that is ahead of its rate may go on.
    Time resume_at = never;
    Time next_cnp_at = Time::min();
    bool owes_cnp = false;
};

// A packet with payload has come with an ECN mark.
void on_ecn_mark(QueuePair& qp, bool is_response);
void on_cnp(QueuePair& qp);
// Adds the CNP that is owed.
void send_cnp(QueuePair& qp, TxBatch& batch);
// For a QP whose rate is limited. Gives how many packets may go now. If none may, a timer schedules the QP again.
u32 allowance(QueuePair& qp, u32 budget);

}  // namespace pvroce::roce::congestion
