// How many packets an RC QP may have unacknowledged.
#pragma once

#include "emu/roce/requester/round_trip.hpp"

namespace pvroce::roce::requester {

struct CongestionWindow {
    [[nodiscard]] u32 usable() const { return std::min(cwnd, limit); }

    // `out` is how many packets were unacknowledged until now. `usual` is how far the window grows on a short path.
    void on_acknowledged(u32 packets, u32 out, u32 usual, const RoundTrip& round_trip) {
        sent_before_cut -= std::min(sent_before_cut, packets);
        since_loss = std::min(since_loss + packets, 2 * tunables::largest_window);
        since_ecn = std::min(since_ecn + packets, tunables::largest_window);
        const bool fills_long_path = round_trip.is_long() && is_calm() && !round_trip.shows_queue() && out >= cwnd / 2;
        const u32 most = std::min(fills_long_path ? tunables::largest_window : usual, limit);
        if (cwnd >= most) return;
        const u32 packets_per_step =
            std::min(cwnd, fills_long_path ? tunables::packets_to_grow_on_long_path : tunables::packets_to_grow_window);
        acknowledged += packets;
        cwnd = std::min(cwnd + acknowledged / packets_per_step, most);
        acknowledged %= packets_per_step;
    }

    // Go-back-N sends a whole window again for each loss. Where losses are far apart that is cheap, and the window
    // gives up only what was waiting in queues. Where they are close together it halves.
    void on_loss(const RoundTrip& round_trip) {
        const u32 window = usable();
        const u32 worth_keeping = std::min(round_trip.not_queued(window), std::exchange(since_loss, 0) / 2);
        if (window > tunables::smallest_window) cwnd = std::max({window / 2, worth_keeping, tunables::smallest_window});
    }

    // For a CNP, or an ECN mark on a response. DCQCN's rate alone would take many round trips to fall as far as an
    // incast needs, and all the while the switch's queue would overflow. Returns whether the rate should fall too.
    //
    // On a long path, marks keep coming for a round trip after the first cut, and a cut for each would leave almost
    // nothing. So marks that end a calm spell only make the window give up what was queued. If they persist, the path
    // is congested, and what looked like its length may be other senders' queue.
    bool on_ecn(u32 unacknowledged, const RoundTrip& round_trip) {
        if (is_calm()) gentle_cuts_left = tunables::gentle_cuts;
        since_ecn = 0;
        if (sent_before_cut != 0) return !cut_was_gentle;
        if (unacknowledged == 0) return true;
        sent_before_cut = unacknowledged;
        cut_was_gentle = gentle_cuts_left != 0 && round_trip.is_long();
        gentle_cuts_left -= cut_was_gentle ? 1 : 0;
        const u32 window = std::min(cwnd, unacknowledged);
        const u32 kept = cut_was_gentle ? std::min(round_trip.not_queued(window), window - window / 8) : 0;
        cwnd = std::max({window / 2, kept, tunables::smallest_congested_window});
        return true;
    }

    [[nodiscard]] bool is_calm() const { return since_ecn >= std::max(cwnd, tunables::usual_window); }

    u32 cwnd = tunables::usual_window;
    // The QP's share of a receive buffer, if it uses one.
    u32 limit = tunables::largest_window;
    // Packets that have been acknowledged since the window last grew, since the last loss, and since the last mark.
    u32 acknowledged = 0;
    u32 since_loss = 0;
    u32 since_ecn = tunables::largest_window;
    // Packets that were out when congestion last cut the window. Marks on them must not cut it again.
    u32 sent_before_cut = 0;
    bool cut_was_gentle = false;
    u8 gentle_cuts_left = 0;
};

}  // namespace pvroce::roce::requester
