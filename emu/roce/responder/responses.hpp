// The responder resources, and the responses that are sent from them: those of READs, atomics, FLUSH and ATOMIC WRITE.
#pragma once

#include "emu/roce/queue_pair.hpp"

namespace pvroce::roce::responder {

// Whether the peer keeps within max_dest_rd_atomic with one more request.
bool has_free_resource(QueuePair& qp);
// For a request that has been executed, and counted in the MSN. Gives the PSNs that it takes.
u32 add_resource(QueuePair& qp, const wire::Headers& request, u64 atomic_result);
// For a duplicate request. Only a READ is executed again.
void repeat_response(QueuePair& qp, const wire::Headers& request);
// Adds up to `budget` packets to the batch.
void send_responses(QueuePair& qp, TxBatch& batch, u32 budget);
// After this, no more of the QP's memory is read for the peer.
void drop_responses(QueuePair& qp);

}  // namespace pvroce::roce::responder
