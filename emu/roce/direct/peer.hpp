// Whether a QP and its peer may do without frames, and what they count when they do.
#pragma once

#include "emu/direct/terms.hpp"
#include "emu/queue/totals.hpp"

namespace pvroce::roce {
class QueuePair;
}

namespace pvroce::roce::direct {

using namespace pvroce::direct;

Terms terms_of(QueuePair& qp);
// The QP that this one's frames would reach in this daemon, on any core, or null.
QueuePair* find_peer(const QueuePair& qp);
// The peer, if the two agree and this core can copy between them now. Otherwise null.
QueuePair* reachable_peer(QueuePair& qp);

// These add to the counters of a requester, and of its responder. The second also moves the ePSN and the MSN.
void count_as_requester(QueuePair& qp, const queue::Totals& totals);
void count_as_responder(QueuePair& qp, const queue::Totals& totals);

}  // namespace pvroce::roce::direct
