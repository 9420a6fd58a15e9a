// What --udp gives a context: whom it hears through the daemon's UDP port, and how large its packets there may be.
#pragma once

#include <algorithm>
#include <functional>
#include <set>
#include <vector>

#include "emu/base/error.hpp"
#include "emu/base/published.hpp"
#include "emu/wire/ethernet.hpp"

namespace pvroce::rm {

// Inside the daemon, every packet is an Ethernet frame. This MAC stands for all peers behind the UDP port, as a
// router's does on a real link.
inline constexpr Mac udp_gateway{{0x02, 'u', 'd', 'p', 0x12, 0xb7}};

// The limits that --udp=ADDRESS and --udp-peers set. An empty one allows all.
struct UdpScope {
    [[nodiscard]] bool allows_own(const Gid& own) const { return !address || own == *address || own.is_multicast(); }
    [[nodiscard]] bool allows_peer(const Gid& peer) const {
        const auto has_peer = [&peer](const std::vector<Prefix>& list) {
            return list.empty() ||
                   std::ranges::any_of(list, [&peer](const Prefix& prefix) { return prefix.holds(peer); });
        };
        return has_peer(daemons_peers) && has_peer(runs_peers);
    }
    bool operator==(const UdpScope&) const = default;

    std::optional<Gid> address;
    std::vector<Prefix> daemons_peers;
    std::vector<Prefix> runs_peers;
};

struct UdpAccess {
    // For poll cores and the control thread.
    [[nodiscard]] bool hears(const Gid& source, const Gid& dest) const {
        return std::ranges::any_of(
            scopes.get(), [&](const UdpScope& scope) { return scope.allows_own(dest) && scope.allows_peer(source); });
    }

    // A run has one scope. The daemon's own QP 1 carries every run's CM messages, and so has all of theirs.
    Published<std::vector<UdpScope>> scopes;
    // The largest path MTU that fits the interface.
    std::atomic<u32> mtu{wire::largest_path_mtu};
    // Has the kernel pass on a multicast group's datagrams, for as long as the result is kept. Any thread may call it.
    std::function<Result<std::shared_ptr<const void>>(const Gid& group)> join;
    // The peers that its programs have addressed, so that news of a peer goes only to those who use it. For the
    // control thread.
    std::set<Gid> addressed;
};

}  // namespace pvroce::rm
