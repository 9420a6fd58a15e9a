// The QPs that have work: clients take turns, and so do each client's QPs. Many busy QPs earn a client no more.
#pragma once

#include "emu/roce/queue_pair.hpp"

namespace pvroce::roce {

class FairQueue {
public:
    [[nodiscard]] bool empty() const { return size_ == 0; }
    [[nodiscard]] u32 size() const { return size_; }

    // Does nothing to a member of any fair queue.
    void push(QueuePair& qp) {
        if (qp.run_link.linked) return;
        Lane& lane = lane_of(qp);
        qp.run_queue = this;
        lane.qps.push(qp);
        turns_.push(lane);
        ++size_;
    }

    // Takes a QP out of whichever queue it is in, if any.
    static void remove(QueuePair& qp) {
        if (!qp.run_link.linked) return;
        FairQueue& queue = *qp.run_queue;
        Lane& lane = queue.lane_of(qp);
        lane.qps.remove(qp);
        if (lane.qps.empty()) queue.turns_.remove(lane);
        --queue.size_;
    }

    QueuePair& pop() {
        Lane& lane = turns_.pop();
        QueuePair& qp = lane.qps.pop();
        if (!lane.qps.empty()) turns_.push(lane);
        --size_;
        return qp;
    }

private:
    struct Lane {
        IntrusiveQueue<QueuePair, &QueuePair::run_link> qps;
        QueueLink<Lane> link;
    };

    // Clients whose serials are a multiple of the lane count apart share a turn, so that nothing is allocated.
    Lane& lane_of(const QueuePair& qp) { return lanes_[qp.client->serial() % lanes_.size()]; }

    std::array<Lane, 256> lanes_;
    IntrusiveQueue<Lane, &Lane::link> turns_;
    u32 size_ = 0;
};

}  // namespace pvroce::roce
