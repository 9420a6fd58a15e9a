// The host device's GIDs, which follow its interfaces' addresses, and the way to each peer. For the control thread.
#pragma once

#include "emu/base/event_loop.hpp"
#include "emu/cm/router.hpp"
#include "emu/host/companion.hpp"
#include "emu/net/network.hpp"
#include "emu/rm/context.hpp"
#include "emu/rm/gid_claims.hpp"

namespace pvroce::host {

class Addresses final : public cm::Router {
public:
    // A companion's addresses are claimed, so that no VM can take them.
    static Result<std::unique_ptr<Addresses>> follow(EventLoop& loop, rm::DeviceContext device_context,
                                                     rm::GidClaims& claims, Companion companion);

    // Takes in any change that the kernel has announced, so that an address works as soon as it has been added.
    void catch_up();

    [[nodiscard]] const rm::Device& device() const override { return device_context_.device; }
    [[nodiscard]] std::optional<u32> index_of(const Gid& gid) const override;
    [[nodiscard]] Result<cm::Path> path(u32 source_index, const Gid& dest) const override;
    [[nodiscard]] Result<cm::Path> route(const Gid& dest, u32 scope) const override;
    [[nodiscard]] const std::string& interface() const { return companion_.name; }

    Task on_change = [] {};
    // Follows any announcement, which may be of a link.
    Task on_announcement = [] {};

private:
    Addresses(EventLoop& loop, rm::DeviceContext device_context, rm::GidClaims& claims, Companion companion,
              net::Network network, Fd announcements);
    [[nodiscard]] std::optional<rm::GidTable::Entries> read_interfaces() const;
    void refresh();
    [[nodiscard]] Result<Mac> find_on_wire(const rm::GidEntry& source, const Gid& dest) const;

    rm::DeviceContext device_context_;
    rm::GidClaims& claims_;
    Companion companion_;
    net::Network network_;
    Fd announcements_;
    EventLoop::Watch watch_;
};

}  // namespace pvroce::host
