// The work that a kernel leaves to a network card: checksums, and cutting TCP into segments.
#pragma once

#include <functional>

#include "emu/wire/ethernet.hpp"

namespace pvroce::wire {

// A virtio-net header, which is how packet sockets describe that work.
struct Offloads {
    static constexpr u8 needs_checksum = 1;
    // A value of `segmentation`, since Linux 6.2.
    static constexpr u8 udp_segments = 5;

    u8 flags;
    u8 segmentation;
    u16 header_length;
    u16 segment_size;
    u16 checksum_start;
    u16 checksum_offset;
};
static_assert(sizeof(Offloads) == 10);

// Calls `emit` with each finished frame. Returns false if the work is of a kind that it cannot do.
bool finish_offloads(const Offloads& offloads, Bytes frame, const std::function<void(ConstBytes)>& emit);

// Puts a tag on a frame that has free bytes before it, and gives the longer frame.
inline Bytes insert_vlan_tag(Bytes frame, u16 tag) {
    u8* const start = frame.data() - vlan_tag_size;
    std::memmove(start, frame.data(), 2 * sizeof(Mac));
    store_big<u16>(start + 12, ether_type_vlan);
    store_big<u16>(start + 14, tag);
    return {start, frame.size() + vlan_tag_size};
}

}  // namespace pvroce::wire
