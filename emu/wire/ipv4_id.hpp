// The ICRC covers the IPv4 id. A kernel that cuts a datagram into segments numbers them itself, and a UDP socket never
// shows the id. A CRC is linear, so the difference between two ids gives that between their ICRCs, and the reverse.
#pragma once

#include <optional>

#include "emu/base/bytes.hpp"

namespace pvroce::wire {

// `covered` is the number of bytes that the CRC covers, from the IP header on. It is a multiple of 4, and at most a
// little more than the largest packet. Differences are exclusive ors.
u32 icrc_difference(u16 id_difference, u32 covered);
// Gives nothing if no change of the id alone explains it. One wrong ICRC in 65,536 has such an explanation by chance.
std::optional<u16> id_difference(u32 icrc_difference, u32 covered);

// Gives an IPv4 packet another id, and keeps its ICRC as right, or as wrong, as it was.
void renumber(Bytes packet, u16 id);

}  // namespace pvroce::wire
