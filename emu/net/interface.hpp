// What the kernel says of one of its interfaces, and of an address on one.
#pragma once

#include <optional>
#include <string>

#include "emu/base/address.hpp"

namespace pvroce::net {

struct Interface {
    struct Vlan {
        // The index of the interface underneath.
        u32 parent;
        u16 id;
    };

    u32 index = 0;
    std::string name;
    // It has been set up, as by `ip link set up`.
    bool is_up = false;
    // It can carry frames now: it is up, and has a carrier.
    bool is_running = false;
    u32 mtu = 0;
    // Only Ethernet has one.
    std::optional<Mac> mac;
    std::optional<Vlan> vlan;
};

struct InterfaceAddress {
    u32 interface;
    Gid address;
};

}  // namespace pvroce::net
