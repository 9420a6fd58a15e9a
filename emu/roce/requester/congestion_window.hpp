// How many packets an RC QP may have unacknowledged.
#pragma once

#include <algorithm>

#include "emu/roce/tunables.hpp"

namespace pvroce::roce::requester {

struct CongestionWindow {
    void on_acknowledged(u32 packets) {
        if (cwnd == tunables::largest_window) return;
        sent_before_cut -= std::min(sent_before_cut, packets);
        const u32 packets_per_step = std::min(cwnd, tunables::packets_to_grow_window);
        acknowledged += packets;
        cwnd = std::min(cwnd + acknowledged / packets_per_step, tunables::largest_window);
        acknowledged %= packets_per_step;
    }

    void on_loss() {
        if (cwnd > tunables::smallest_window) cwnd = std::max(cwnd / 2, tunables::smallest_window);
    }

    // For a CNP, or an ECN mark on a response. DCQCN's rate alone would take many round trips to fall as far as an
    // incast needs, and all the while the switch's queue would overflow.
    void on_ecn(u32 unacknowledged) {
        if (sent_before_cut != 0 || unacknowledged == 0) return;
        sent_before_cut = unacknowledged;
        cwnd = std::max(std::min(cwnd, unacknowledged) / 2, tunables::smallest_congested_window);
    }

    u32 cwnd = tunables::largest_window;
    // Packets that have been acknowledged since the window last grew.
    u32 acknowledged = 0;
    // Packets that were out when congestion last cut the window. Marks on them must not cut it again.
    u32 sent_before_cut = 0;
};

}  // namespace pvroce::roce::requester
