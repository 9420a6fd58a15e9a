// What the two kinds of offloaded QP share: those on the card, and QP 1, which is relayed.
#pragma once

#include "emu/offload/queues.hpp"
#include "emu/rm/context.hpp"

namespace pvroce::offload {

class QueuePair : public rm::Qp {
public:
    QueuePair(Poller& owner, rm::QpSetup setup, Qpn qpn);

    void wake() override;
    void leave() override;
    [[nodiscard]] abi::QpAttributes query() const override { return attributes; }

    // Does what the rings ask for.
    virtual void serve() = 0;
    virtual void finish(const ibv_wc& /*entry*/) {}

    // For the poller's list of QPs that have work.
    boost::intrusive::list_member_hook<> runnable_hook;

protected:
    // Takes on the attributes, and on a reset empties the rings.
    void adopt(const abi::QpAttributes& changed);
    void look_for_posts();
    // Reads a request, and checks what the card would not.
    QpError read_send(u32 index, queue::SendRequest& request) const;
    // The request's source and destination.
    QpError address_of(const queue::SendRequest& request, Gid& source, abi::AddressAttributes& address) const;
    // Frees the queue's oldest slot, and gives the start of its completion.
    abi::Cqe retire(queue::WorkQueue& queue, abi::WcStatus outcome);
    // Completes the oldest send request, which never reached the card.
    void settle_send(const queue::SendRequest& request, const QpError& error);
    // Flushes what the turn's budget allows, and wakes the QP for the rest.
    void flush(queue::WorkQueue& queue) { flush_until(queue, queue.tail); }
    // As the QP leaves SQE: what is still in the send queue is to be flushed, and never sent.
    void mark_sends_stale() { stale_sends_ = sq.tail - sq.head; }
    // Within the same budget. Returns whether none is left.
    bool flush_stale_sends() { return flush_until(sq, sq.head + stale_sends_); }
    void complete(rm::Cq& cq, const abi::Cqe& entry);

    Poller& poller;
    BackendContext& backend;

private:
    void on_stop() override { wake(); }
    // Returns whether it got as far as the count `end`.
    bool flush_until(queue::WorkQueue& queue, u32 end);

    u32 stale_sends_ = 0;
};

}  // namespace pvroce::offload
