// Takes the peer's request packets in PSN order, has the executor carry them out, and acknowledges them.
#pragma once

#include "emu/roce/queue_pair.hpp"

namespace pvroce::roce::responder {

// As QueuePair::receive() and QueuePair::finish(), for a packet from the peer's requester, or a datagram.
bool receive(QueuePair& qp, const wire::Packet& packet, u8 bth_opcode);
bool receive_datagram(QueuePair& qp, const wire::Packet& packet);
bool finish(QueuePair& qp, queue::Executor& executor, const wire::Packet& packet);

// Adds the ACK or NAK that is due, unless responses have to go first.
void send_ack(QueuePair& qp, TxBatch& batch);
// Has an ACK or a NAK for the ePSN sent in the next transmit.
void schedule_ack(QueuePair& qp, u8 syndrome);
// Reports why a request cannot be carried out. On RC it sends a NAK, and unless that is an RNR NAK, it fails the QP.
void reject(QueuePair& qp, const queue::Refusal& refusal);

}  // namespace pvroce::roce::responder
