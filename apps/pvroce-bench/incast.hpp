// Many senders and one receiver behind one link, on virtual time.
#pragma once

#include "emu/base/types.hpp"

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

}  // namespace pvroce::apps
