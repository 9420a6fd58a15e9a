// What DPDK's drivers really carry, where that is not what they report.
#pragma once

#include <rte_ethdev.h>

#include <string>

#include "emu/base/types.hpp"

namespace pvroce::pmd {

struct PortTraits {
    static PortTraits of(const rte_eth_dev_info& info, u32 cores);

    u32 mtu;
    // Some drivers refuse to be told an MTU that they carry all the same.
    bool takes_mtu = true;
    u32 buffer_size;
    u32 queues = 1;
    // The kernel interface underneath, whose MTU and carrier count too.
    std::string interface;
    // The driver connects to its peer only as the port starts, so reconnecting takes a restart.
    bool reconnects_by_restart = false;
};

}  // namespace pvroce::pmd
