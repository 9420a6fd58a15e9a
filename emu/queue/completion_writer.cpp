#include "emu/queue/completion_writer.hpp"

namespace pvroce::queue {

QpError CompletionWriter::make_room(Cq& cq) {
    const QpError overrun{Cause::cq_overrun, {cq.ring.depth()}};
    if (cq.failed) return overrun;
    const QpError bad_index = cq.ring.refresh_head();
    if (!bad_index && cq.ring.tail - cq.ring.head < cq.ring.depth()) return {};
    cq.failed = true;
    cq.events->raise(abi::Event::cq_error, cq.handle);
    return bad_index ? bad_index : overrun;
}

void CompletionWriter::publish_staged() {
    // Slots first: a program that sees a completion may post into its slot at once.
    for (WorkQueue* const queue : queues_) {
        queue->publish_head();
        queue->retired = false;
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

}  // namespace pvroce::queue
