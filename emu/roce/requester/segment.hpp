// Turns the WQEs in flight into packets, within the congestion window.
#pragma once

#include "emu/roce/tx_batch.hpp"

namespace pvroce::roce::requester {

// Adds up to `budget` packets to the batch, and returns whether the QP got anywhere.
bool transmit(QueuePair& qp, TxBatch& batch, u32 budget);

}  // namespace pvroce::roce::requester
