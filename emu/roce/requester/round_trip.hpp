// A connection's round-trip time, smoothed as TCP's is. One packet at a time is timed.
#pragma once

#include <algorithm>

#include "emu/roce/tunables.hpp"

namespace pvroce::roce::requester {

struct RoundTrip {
    [[nodiscard]] bool is_timing() const { return timed_since != never; }
    void start_timing(Psn psn, Time now) {
        timed = psn;
        timed_since = now;
    }
    // For when an ACK could answer either of two copies of the timed packet.
    void stop_timing() { timed_since = never; }

    // Every PSN before `psn` has been acknowledged.
    void on_acknowledged(Psn psn, Time now) {
        if (!is_timing() || psn <= timed) return;
        const Duration sample = now - std::exchange(timed_since, never);
        // Only a sample ends the back-off. If any ACK did, then on a path that has become slow every packet would be
        // probed before it could be timed.
        doublings = 0;
        latest = sample;
        shortest = srtt.count() == 0 ? sample : std::min(shortest, sample);
        if (srtt.count() == 0) srtt = std::max(sample, Duration{1});
        rttvar += (std::chrono::abs(sample - srtt) - rttvar) / 4;
        srtt += (sample - srtt) / 8;
    }

    // Whether the path takes long even when no queue has built up, so that the usual window may not fill it.
    [[nodiscard]] bool is_long() const { return shortest >= tunables::long_round_trip; }
    [[nodiscard]] bool shows_queue() const { return latest > shortest + shortest / 8; }
    // How many of the packets that are on their way are not waiting in a queue. On a short path the times are too
    // coarse to tell, and this gives 0.
    [[nodiscard]] u32 not_queued(u32 packets) const { return is_long() ? packets * shortest / latest : 0; }

    // How long a silence lasts before the requester sends a probe.
    [[nodiscard]] Duration probe_timeout() const {
        const Duration expected = srtt.count() != 0 ? srtt : tunables::assumed_round_trip;
        const Duration first = std::clamp(tunables::probe_round_trips * (expected + rttvar), tunables::shortest_probe,
                                          tunables::longest_probe);
        return std::min(first * (1U << doublings), tunables::longest_probe);
    }
    void back_off() {
        constexpr u8 most_doublings = 20;
        doublings = std::min<u8>(doublings + 1, most_doublings);
    }

    // The smoothed round trip and its mean deviation. They are zero until the first sample.
    Duration srtt{0};
    Duration rttvar{0};
    // Of the samples.
    Duration shortest{0};
    Duration latest{0};
    Time timed_since = never;
    Psn timed;
    // Of the probe timeout.
    u8 doublings = 0;
};

}  // namespace pvroce::roce::requester
