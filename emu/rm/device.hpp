// One RDMA device with one port: what its clients share.
#pragma once

#include <map>

#include "emu/diag/counters.hpp"
#include "emu/diag/injector.hpp"
#include "emu/rm/gid_table.hpp"

namespace pvroce::rm {

struct Device {
    Device(std::string device_name, Mac device_mac, u32 path_mtu)
        : name{std::move(device_name)}, mac{device_mac}, mtu{path_mtu} {}

    [[nodiscard]] bool port_is_up(const abi::Runs& viewer = {}) const {
        return link_up && (injector == nullptr || !injector->hides_port({name, {}, viewer}));
    }

    // For poll cores.
    [[nodiscard]] u16 vlan_of(const GidEntry& source) const {
        const auto& learnt = learnt_vlans.get();
        const auto found = source.vlan == wire::no_vlan ? learnt.find(source.gid) : learnt.end();
        return found != learnt.end() ? found->second : source.vlan;
    }

    const std::string name;
    const Mac mac;
    // The largest path MTU that works, in bytes.
    std::atomic<u32> mtu;
    std::atomic<bool> link_up{true};
    // These two are set before any core knows the device. Without an interface on the switch, it reaches only itself.
    bool isolated = false;
    diag::Injector* injector = nullptr;
    GidTable gids;
    // Counts a guest's changes to the table, after each of which a connected QP checks that its GID is still bound.
    std::atomic<u32> gid_changes{0};
    // The tags that a VM's companion has used with each address. The control thread changes them.
    Published<std::map<Gid, u16>> learnt_vlans;
    diag::Counters counters;
};

}  // namespace pvroce::rm
