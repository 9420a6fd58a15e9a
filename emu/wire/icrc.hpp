// The invariant CRC that ends every RoCEv2 packet.
#pragma once

#include "emu/base/bytes.hpp"

namespace pvroce::wire {

// `packet` runs from the IP header to just before the ICRC, and holds at least the BTH.
u32 icrc(ConstBytes packet);

}  // namespace pvroce::wire
