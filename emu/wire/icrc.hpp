// The invariant CRC that ends every RoCEv2 packet.
#pragma once

#include <string_view>
#include <vector>

#include "emu/base/bytes.hpp"

namespace pvroce::wire {

// A CRC is a sum over its bytes, each weighed by its distance from the end. So a payload's share can be taken as it
// is copied in, in any number of pieces.
struct CrcPath {
    std::string_view name;
    // Gives the share of `size` bytes that start `distance` before the ICRC, at most a largest frame.
    u32 (*copy)(u8* to, const u8* from, u32 size, u32 distance);
    // The packet runs from the IP header to just before the ICRC. Its first `open` bytes hold at least the BTH, and
    // `share` is that of all the rest.
    u32 (*finish)(const u8* packet, u32 size, u32 open, u32 share);
};

// Those that this CPU can run, fastest first.
std::vector<CrcPath> crc_paths();
extern const CrcPath crc_path;

inline u32 icrc(ConstBytes packet) {
    const auto size = static_cast<u32>(packet.size());
    return crc_path.finish(packet.data(), size, size, 0);
}

}  // namespace pvroce::wire
