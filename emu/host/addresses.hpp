// Keeps the host device's GID table equal to its interfaces' addresses, and finds the path to each peer. For the
// control thread.
#pragma once

#include "emu/base/event_loop.hpp"
#include "emu/cm/router.hpp"
#include "emu/host/paired_netdev.hpp"
#include "emu/net/change_monitor.hpp"
#include "emu/net/network.hpp"
#include "emu/rm/context.hpp"
#include "emu/rm/gid_claims.hpp"

namespace pvroce::host {

class Addresses final : public cm::Router {
public:
    // The addresses of a paired netdev are claimed, so that no VM can take them.
    static Result<std::unique_ptr<Addresses>> follow(EventLoop& loop, rm::DeviceContext device_context,
                                                     rm::GidClaims& claims, PairedNetdev netdev);

    // Takes in any change that the kernel has announced, so that an address works as soon as it has been added.
    void catch_up();

    // Puts that address at GID index 0, and loopback and link-local ones last. Without an address, it brings back the
    // kernel's order. No program may have the device open, because they keep GID indices.
    void reorder(const std::optional<Gid>& first);

    [[nodiscard]] const rm::Device& device() const override { return device_context_.device; }
    [[nodiscard]] std::optional<u32> index_of(const Gid& gid) const override;
    [[nodiscard]] Result<cm::Path> path(u32 source_index, const Gid& dest, rm::UdpAccess* udp) const override;
    [[nodiscard]] Result<cm::Path> route(const Gid& dest, u32 scope, rm::UdpAccess* udp) const override;
    // The largest path MTU that fits the kernel's route to a peer behind the UDP port.
    [[nodiscard]] static Result<u32> udp_path_mtu(const rm::GidEntry& source, const Gid& dest);
    [[nodiscard]] const std::string& interface() const { return netdev_.name; }
    [[nodiscard]] const net::Network& network() const { return network_; }

    // Called after the GID table has changed.
    Task on_change = [] {};
    // Called after the kernel has announced any change, to a link or to an address.
    Task on_announcement = [] {};

private:
    Addresses(EventLoop& loop, rm::DeviceContext device_context, rm::GidClaims& claims, PairedNetdev netdev,
              net::Network network, net::ChangeMonitor changes);
    [[nodiscard]] Result<rm::GidTable::Entries> read_interfaces() const;
    void refresh();
    void publish(rm::GidTable::Entries entries);
    [[nodiscard]] Result<u32> find_by_udp(u32 source_index, const Gid& dest, rm::UdpAccess& udp) const;
    [[nodiscard]] Result<Mac> find_on_wire(const rm::GidEntry& source, const Gid& dest) const;

    rm::DeviceContext device_context_;
    rm::GidClaims& claims_;
    PairedNetdev netdev_;
    net::Network network_;
    net::ChangeMonitor changes_;
    EventLoop::Watch watch_;
};

}  // namespace pvroce::host
