// The kernel interface that owns the host device's addresses.
#pragma once

#include "emu/wire/ethernet.hpp"

namespace pvroce::host {

struct PairedNetdev {
    // Without one, the device has all of the host's addresses, and reaches only itself.
    std::string name;
    // Of the interface's own addresses. Those of a VLAN interface on top of it have that one's.
    u16 vlan = wire::no_vlan;
    // Whether there can be peers that the daemon does not know.
    bool has_uplink = false;
};

}  // namespace pvroce::host
