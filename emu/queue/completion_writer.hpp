// The one path for completions and flushes. Entries are written at once, but clients see them only after publish(), so
// that each index in shared memory is stored once a turn.
#pragma once

#include "emu/abi/host/doorbell.hpp"
#include "emu/queue/cqe.hpp"
#include "emu/queue/qp_queues.hpp"

namespace pvroce::queue {

class CompletionWriter {
public:
    CompletionWriter() {
        queues_.reserve(usual_most);
        cqs_.reserve(usual_most);
    }

    // Frees the queue's oldest slot.
    void retire(WorkQueue& queue) {
        ++queue.head;
        publish_later(queue);
    }
    void publish_later(WorkQueue& queue) {
        if (!std::exchange(queue.is_listed, true)) queues_.push_back(&queue);
    }
    // As WorkQueue::hold(), until the next publish().
    void hold(WorkQueue& queue) {
        if (queue.hold()) publish_later(queue);
    }

    // `cq` is one of the QP's two.
    void complete(const QpQueues& qp, Cq& cq, const abi::Cqe& entry, bool solicited) {
        SharedRing& ring = cq.ring;
        if ((cq.failed || cq.is_full()) && !make_room(qp, cq)) return;
        u8* const slot = ring.slot(ring.tail++);
        store(slot, entry);
        if (cq.has_timestamps) add_timestamp(slot);
        // The client last had the next slots in its cache.
        prefetch_for_write(ring.slot(ring.tail + 3));
        const bool is_error = entry.status != PVRDMA_WC_SUCCESS;
        if (cq.staged == 0) cqs_.push_back(&cq);
        cq.staged |= abi::cq_arm::any | (solicited || is_error ? abi::cq_arm::solicited : 0);
        qp.owner.on_completion(is_error);
    }

    // Completes the oldest requests of the QP's send queue, or of its own receive queue, with the flush status. It
    // stops before the count `end`, and takes one from `budget` for each. Returns whether it got that far.
    bool flush(const QpQueues& qp, WorkQueue& queue, u32 end, u32& budget) {
        const bool is_receive = &queue != &qp.sq;
        for (; queue.head != end && budget != 0; --budget) {
            const abi::Cqe entry = flush_cqe(queue.wr_id(queue.head), qp.handle, is_receive);
            retire(queue);
            complete(qp, is_receive ? qp.recv_cq : qp.send_cq, entry, false);
        }
        return queue.head == end;
    }

    void publish() {
        // Slots first: a program that sees a completion may post into its slot at once.
        for (WorkQueue* const queue : queues_) {
            queue->publish();
            queue->is_listed = false;
        }
        queues_.clear();
        if (cqs_.empty()) return;

        for (const Cq* const cq : cqs_) cq->ring.publish_tail();
        // The driver arms and then polls; we publish and then look at the arm. One of the two sees the other.
        std::atomic_thread_fence(std::memory_order_seq_cst);
        for (Cq* const cq : cqs_) {
            if ((cq->arm->load() & std::exchange(cq->staged, 0)) == 0) continue;
            cq->arm->store(0);
            cq->events->notify_cq(cq->handle, cq->channel);
        }
        cqs_.clear();
    }

private:
    static constexpr std::size_t usual_most = 1024;

    [[gnu::noinline]] static bool make_room(const QpQueues& qp, Cq& cq) {
        const QpError bad_index = cq.failed ? QpError{} : cq.ring.refresh_head();
        if (!cq.failed && !bad_index && !cq.is_full()) return true;
        const bool is_first = !std::exchange(cq.failed, true);
        if (is_first) cq.events->raise(abi::Event::cq_error, cq.handle);
        qp.owner.on_cq_failure(bad_index ? bad_index : QpError{Cause::cq_overrun, {cq.ring.depth()}}, is_first);
        return false;
    }

    std::vector<WorkQueue*> queues_;
    std::vector<Cq*> cqs_;
};

}  // namespace pvroce::queue
