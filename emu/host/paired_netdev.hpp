// The kernel interface whose IP addresses are the host device's GIDs, as a RoCE card's Ethernet interface gives it its
// own. It is the one that --tap or --netdev names.
#pragma once

#include "emu/wire/ethernet.hpp"

namespace pvroce::host {

struct PairedNetdev {
    // Empty if there is none. The device then has all of the host's addresses, and reaches only itself.
    std::string name;
    // The VLAN of the interface's own addresses. An address of a VLAN interface on top of it has that interface's VLAN.
    u16 vlan = wire::no_vlan;
    // Whether there can be peers outside this daemon, whose MACs the kernel has to find.
    bool has_uplink = false;
};

}  // namespace pvroce::host
