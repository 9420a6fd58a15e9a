// Carries out SENDs, WRITEs and READs between two QPs of one core, with no frames. Requests still take their PSNs, and
// move a whole number of packets at a time, so frames can take over at any point. They do so for whatever is not
// routine, and for a request that fails a check, so an error is the same on every path.
#pragma once

#include "emu/roce/tx_batch.hpp"

namespace pvroce::roce::direct {

// As requester::transmit(), which it calls for what needs frames.
bool transmit(QueuePair& qp, TxBatch& batch, u32 budget);

}  // namespace pvroce::roce::direct
