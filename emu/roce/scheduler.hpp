// Which of a core's QPs have work, and whose timers are due. QPs carry their own links, so nothing is allocated.
#pragma once

#include <array>
#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>

#include "emu/base/types.hpp"

namespace pvroce::roce {

class FairQueue;

// The part of a QP that only the classes of this file touch.
struct SchedulerLinks {
    explicit SchedulerLinks(u32 client_serial) : lane{static_cast<u8>(client_serial)} {}

    boost::intrusive::list_member_hook<> run_link;
    FairQueue* run_queue = nullptr;
    boost::intrusive::list_member_hook<> ack_link;
    boost::intrusive::set_member_hook<> timer_link;
    // Its place among the timers, which may be earlier than its real deadline.
    Time timer_due = never;
    // Clients whose serial numbers are a multiple of 256 apart share a lane.
    const u8 lane;
};

template <class Item, boost::intrusive::list_member_hook<> Item::* Link>
using LinkedList =
    boost::intrusive::list<Item, boost::intrusive::member_hook<Item, boost::intrusive::list_member_hook<>, Link>,
                           boost::intrusive::constant_time_size<false>>;

// Round robin on two levels: clients take turns, and so do each client's QPs. Many busy QPs earn a client no more.
class FairQueue {
public:
    [[nodiscard]] bool empty() const { return size_ == 0; }
    [[nodiscard]] u32 size() const { return size_; }

    // Does nothing to a member of any fair queue.
    void push(SchedulerLinks& qp) {
        if (qp.run_link.is_linked()) return;
        Lane& lane = lanes_[qp.lane];
        qp.run_queue = this;
        if (lane.qps.empty()) turns_.push_back(lane);
        lane.qps.push_back(qp);
        ++size_;
    }

    // Takes a QP out of whichever queue it is in, if any.
    static void remove(SchedulerLinks& qp) {
        if (!qp.run_link.is_linked()) return;
        FairQueue& queue = *qp.run_queue;
        Lane& lane = queue.lanes_[qp.lane];
        lane.qps.erase(lane.qps.iterator_to(qp));
        if (lane.qps.empty()) queue.turns_.erase(queue.turns_.iterator_to(lane));
        --queue.size_;
    }

    SchedulerLinks& pop() {
        Lane& lane = turns_.front();
        SchedulerLinks& qp = lane.qps.front();
        turns_.pop_front();
        lane.qps.pop_front();
        if (!lane.qps.empty()) turns_.push_back(lane);
        --size_;
        return qp;
    }

private:
    struct Lane {
        LinkedList<SchedulerLinks, &SchedulerLinks::run_link> qps;
        boost::intrusive::list_member_hook<> link;
    };

    std::array<Lane, 256> lanes_;
    LinkedList<Lane, &Lane::link> turns_;
    u32 size_ = 0;
};

// The QPs that owe an ACK, a NAK or a CNP. Those go out before any data.
class AckQueue {
public:
    [[nodiscard]] bool empty() const { return qps_.empty(); }
    void push(SchedulerLinks& qp) {
        if (!qp.ack_link.is_linked()) qps_.push_back(qp);
    }
    void remove(SchedulerLinks& qp) {
        if (qp.ack_link.is_linked()) qps_.erase(qps_.iterator_to(qp));
    }
    SchedulerLinks& pop() {
        SchedulerLinks& qp = qps_.front();
        qps_.pop_front();
        return qp;
    }

private:
    LinkedList<SchedulerLinks, &SchedulerLinks::ack_link> qps_;
};

// One timer for each QP.
class Timers {
public:
    // Every ACK puts a QP's deadline off, so a timer is never moved to a later time. It fires early, and is set again.
    void set(SchedulerLinks& qp, Time due) {
        if (due >= qp.timer_due) return;
        remove(qp);
        qp.timer_due = due;
        qps_.insert(qp);
    }
    void remove(SchedulerLinks& qp) {
        if (qp.timer_link.is_linked()) qps_.erase(qps_.iterator_to(qp));
        qp.timer_due = never;
    }

    [[nodiscard]] Time next_due() const { return qps_.empty() ? never : qps_.begin()->timer_due; }
    [[nodiscard]] SchedulerLinks& first() { return *qps_.begin(); }

private:
    struct Due {
        using type = Time;
        const Time& operator()(const SchedulerLinks& qp) const { return qp.timer_due; }
    };

    boost::intrusive::multiset<
        SchedulerLinks,
        boost::intrusive::member_hook<SchedulerLinks, boost::intrusive::set_member_hook<>, &SchedulerLinks::timer_link>,
        boost::intrusive::key_of_value<Due>, boost::intrusive::constant_time_size<false>>
        qps_;
};

}  // namespace pvroce::roce
