// The transport's tuning constants.
#pragma once

#include "emu/abi/limits.hpp"

namespace pvroce::roce::tunables {

// Packets that one turn sends, ACKs aside. A burst has to be still in cache when it is received.
inline constexpr u32 burst = 32;

// Packets that one QP sends before the next has its turn.
inline constexpr u32 quantum = 16;

// Packets that an RC QP may have unacknowledged.
inline constexpr std::int32_t window = 256;

// A long message asks for an ACK this often, so that the window moves.
inline constexpr u32 ack_interval = 32;

// Requests that a QP may have started and not retired. A power of two.
inline constexpr u32 requests_in_flight = 256;
static_assert(requests_in_flight >= abi::limits::outstanding_reads);

// A requester probes after this many round trips of silence, within these bounds, and doubles the wait each time.
inline constexpr u32 probe_round_trips = 3;
inline constexpr Duration shortest_probe = std::chrono::microseconds{50};
inline constexpr Duration longest_probe = std::chrono::seconds{1};
// Until a round trip has been measured.
inline constexpr Duration assumed_round_trip = std::chrono::microseconds{500};

}  // namespace pvroce::roce::tunables
