// Ring arithmetic. Each side counts freely in private, and shows its count modulo twice the depth.
#pragma once

#include <atomic>
#include <optional>

#include "emu/base/bytes.hpp"

namespace pvroce::abi {

using SharedWord = std::atomic<u32>;
static_assert(sizeof(SharedWord) == 4 && SharedWord::is_always_lock_free);

// NOLINTNEXTLINE(readability-non-const-parameter): the word is written.
inline SharedWord& word_at(u8* page, u32 offset) { return *reinterpret_cast<SharedWord*>(page + offset); }

// Where a ring's indices lie in a queue's first page.
struct IndexOffsets {
    u32 producer;
    u32 consumer;
};

struct HeaderLayout {
    IndexOffsets send;
    // CQs, SRQs and event rings use this one too.
    IndexOffsets recv;
};

inline constexpr HeaderLayout guest_layout{{0, 4}, {8, 12}};
// One cache line each, so that neither side's stores disturb the other's.
inline constexpr HeaderLayout host_layout{{0, 64}, {128, 192}};
// Host only: a CQ's arm word.
inline constexpr u32 host_arm_offset = 256;
// Host only: the word after that one counts the CQ's unpolled entries that the library keeps outside the ring.
inline SharedWord& kept_entries(SharedWord& arm) { return (&arm)[1]; }
// Host only: a receive queue that the library takes from too shows its whole count as the consumer's index. This bit
// is set there while the daemon is taking receives.
inline constexpr u32 held_by_daemon = 1U << 31;

constexpr u32 ring_index(u32 count, u32 depth) { return count & (2 * depth - 1); }

// Turns the other side's index into a count from `lowest` to `highest`, unless it cannot be one.
constexpr std::optional<u32> count_from_index(u32 index, u32 lowest, u32 highest, u32 depth) {
    const u32 advance = ring_index(index - lowest, depth);
    if (index >= 2 * depth || advance > highest - lowest) return std::nullopt;
    return lowest + advance;
}

// The driver masks event ring indices with a size that need not be a power of two, so 3,072 slots work as 1,024.
constexpr u32 working_depth(u32 claimed) { return claimed & (0 - claimed); }

}  // namespace pvroce::abi
