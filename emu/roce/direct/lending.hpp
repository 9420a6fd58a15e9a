// A QP's part in the library path: it keeps the pair told of its terms, moves its PSNs and counters past what the
// libraries have done, and decides who has its send queue. Each function does nothing for a QP that has no pair.
#pragma once

#include "emu/roce/direct/peer.hpp"

namespace pvroce::roce::direct {

// After anything that terms_of() depends on has changed.
void review(QueuePair& qp);
// Comes before any use of the QP's PSNs or counters.
void catch_up(QueuePair& qp);
// Returns whether the daemon has the send queue. If not, the QP will be woken again.
bool take_send_queue(QueuePair& qp);
// Whether the library could have the send queue, once nothing is in flight.
bool may_lend(QueuePair& qp);
// The QP has nothing in flight, and its doorbell is not suppressed.
void lend_send_queue(QueuePair& qp);
void on_timer(QueuePair& qp);

}  // namespace pvroce::roce::direct
