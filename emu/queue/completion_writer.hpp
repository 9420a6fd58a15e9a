// Shows one core's progress to clients, touching each shared index once a turn.
#pragma once

#include "emu/abi/host/doorbell.hpp"
#include "emu/queue/cq.hpp"
#include "emu/queue/work_queue.hpp"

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
        if (!std::exchange(queue.retired, true)) queues_.push_back(&queue);
    }

    QpError complete(Cq& cq, const abi::Cqe& entry, bool solicited) {
        SharedRing& ring = cq.ring;
        if (cq.failed || ring.tail - ring.head == ring.depth()) {
            if (const QpError error = make_room(cq)) return error;
        }
        store(ring.slot(ring.tail++), entry);
        // The client last had the next slots in its cache.
        prefetch_for_write(ring.slot(ring.tail + 3));
        if (cq.staged == 0) cqs_.push_back(&cq);
        cq.staged |= abi::cq_arm::any | (solicited || entry.status != PVRDMA_WC_SUCCESS ? abi::cq_arm::solicited : 0);
        return {};
    }

    void publish() {
        if (!queues_.empty() || !cqs_.empty()) publish_staged();
    }

private:
    static constexpr std::size_t usual_most = 1024;

    static QpError make_room(Cq& cq);
    void publish_staged();

    std::vector<WorkQueue*> queues_;
    std::vector<Cq*> cqs_;
};

}  // namespace pvroce::queue
