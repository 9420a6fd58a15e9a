// One RDMA device with one port: what its clients share.
#pragma once

#include "emu/rm/counters.hpp"
#include "emu/rm/gid_table.hpp"

namespace pvroce::rm {

struct Device {
    Device(std::string device_name, Mac device_mac, u32 path_mtu)
        : name{std::move(device_name)}, mac{device_mac}, mtu{path_mtu} {}

    const std::string name;
    const Mac mac;
    // The largest path MTU that works, in bytes.
    std::atomic<u32> mtu;
    std::atomic<bool> port_up{true};
    GidTable gids;
    Counters counters;
};

}  // namespace pvroce::rm
