// The host device's GIDs, which follow its interfaces' addresses, and the way to each peer. For the control thread.
#pragma once

#include <netinet/in.h>

#include "emu/base/event_loop.hpp"
#include "emu/host/companion.hpp"
#include "emu/host/network.hpp"
#include "emu/rm/client.hpp"
#include "emu/rm/gid_claims.hpp"

namespace pvroce::host {

struct Path {
    u32 source_index = 0;
    Gid source;
    Gid dest;
    Mac dest_mac;
    u32 mtu = 0;
};

class Addresses {
public:
    // While a peer's MAC is being asked for, path() and route() fail with neighbour_pending. Try them again after this.
    static constexpr std::chrono::milliseconds retry_interval{2};

    // A companion's addresses are claimed, so that no VM can take them.
    static Result<std::unique_ptr<Addresses>> follow(EventLoop& loop, rm::Hardware hardware, rm::GidClaims& claims,
                                                     Companion companion);

    // Takes in any change that the kernel has announced, so that an address works as soon as it has been added.
    void catch_up();

    [[nodiscard]] std::optional<u32> index_of(const Gid& gid) const;
    [[nodiscard]] Result<Path> path(u32 source_index, const Gid& dest) const;
    // Chooses the source as the kernel would.
    [[nodiscard]] Result<Path> route(const Gid& dest, u32 scope) const;

    [[nodiscard]] const rm::Device& device() const { return hardware_.device; }
    [[nodiscard]] const std::string& interface() const { return companion_.name; }

    Task on_change = [] {};
    // Follows any announcement, which may be of a link.
    Task on_announcement = [] {};

private:
    Addresses(EventLoop& loop, rm::Hardware hardware, rm::GidClaims& claims, Companion companion, Network network,
              Fd announcements);
    [[nodiscard]] std::optional<rm::GidTable::Entries> read_interfaces() const;
    void refresh();
    [[nodiscard]] Result<Mac> find_on_wire(const rm::GidEntry& source, const Gid& dest) const;

    rm::Hardware hardware_;
    rm::GidClaims& claims_;
    Companion companion_;
    Network network_;
    Fd announcements_;
    EventLoop::Watch watch_;
};

// Conversions for AF_INET and AF_INET6. Any other family gives nothing.
struct SocketAddress {
    Gid gid;
    u16 port = 0;
    u32 scope = 0;

    static std::optional<SocketAddress> from(const sockaddr* address);
    [[nodiscard]] sockaddr_in6 to_sockaddr() const;
    [[nodiscard]] bool is_wildcard() const { return gid.is_ipv4() ? load<u32>(gid.ipv4()) == 0 : gid.is_empty(); }
};

}  // namespace pvroce::host
