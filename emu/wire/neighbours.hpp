// Answers to ARP and IPv6 neighbour discovery, on another's behalf.
#pragma once

#include <functional>
#include <vector>

#include "emu/wire/ethernet.hpp"

namespace pvroce::wire {

// The frame that says that `mac` has the address which `frame` asks for, if `speaks_for` that address. Otherwise it
// is empty, as it is for a sender that only checks or announces an address of its own.
std::vector<u8> answer_neighbour(ConstBytes frame, const Mac& mac, const std::function<bool(const Gid&)>& speaks_for);

}  // namespace pvroce::wire
