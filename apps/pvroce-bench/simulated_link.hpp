// The transport on one link of a given speed, on virtual time: with many senders, or with delay and loss.
#pragma once

#include "harness/workload.hpp"

namespace pvroce::apps {

struct IncastOutcome {
    // The share of the link's time that went to frames of messages that completed. Resends do not count.
    double busy;
    // Jain's index, over each sender's completed bytes.
    double fairness;
    u32 failed_qps;
    u64 retransmissions;
    u64 cnps;
};

// It lasts as long as the link needs for 256 messages from each sender, and all start at once.
IncastOutcome simulate_incast(u32 senders, double gigabits);

struct LongLink {
    double gigabits;
    Duration round_trip;
    // The chance that a frame is lost, in each direction.
    double loss;
    u32 mtu;
    harness::Verb verb;
};

struct LongLinkOutcome {
    // The payload of the messages that completed, as a share of all the bits that the link could carry.
    double goodput;
    bool has_failed;
    u64 retransmissions;
};

// One QP streams 64 KiB WRITEs or READs, from its first packet on, for as long as the link needs for 8,192 of them.
LongLinkOutcome simulate_long_link(const LongLink& link);

}  // namespace pvroce::apps
