// Turns ACKs, NAKs and responses into completions.
#pragma once

#include "emu/queue/executor.hpp"
#include "emu/wire/packet.hpp"

namespace pvroce::roce {
class QueuePair;
}

namespace pvroce::roce::requester {

// As QueuePair::receive() and QueuePair::finish(), for a packet from the peer's responder.
bool receive(QueuePair& qp, const wire::Packet& packet);
bool finish(QueuePair& qp, queue::Executor& executor, const wire::Packet& packet);

// Every PSN before this one has arrived, and every response before it has landed.
void acknowledge(QueuePair& qp, Psn psn);
// Completes the oldest WQEs, as far as they have been acknowledged.
void retire_finished(QueuePair& qp);

// Completes the oldest WQE with an error, and stops the send queue.
void fail_oldest(QueuePair& qp, abi::WcStatus status, const QpError& error);
// For a WQE that cannot be sent. Completions keep their order, so unless it is the oldest, nothing happens until it is
// tried again and found bad again.
void refuse(QueuePair& qp, u32 index, const QpError& error, const queue::Opcode& opcode);

// Forgets all that is in flight. Work resumes at the send queue's head, and at the first PSN that was never sent.
void abandon(QueuePair& qp);
// For a QP with nothing in flight. It also forgets what it has learnt of the path.
void start_afresh(QueuePair& qp, Psn psn);

}  // namespace pvroce::roce::requester
