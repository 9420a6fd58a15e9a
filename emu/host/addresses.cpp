#include "emu/host/addresses.hpp"

#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <net/if.h>

#include "emu/base/log.hpp"

namespace pvroce::host {

Result<std::unique_ptr<Addresses>> Addresses::follow(EventLoop& loop, rm::DeviceContext device_context,
                                                     rm::GidClaims& claims, Companion companion) {
    PVROCE_LET(network, net::Network::open());
    PVROCE_LET(announcements,
               Fd::adopt(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE), "netlink"));
    const sockaddr_nl groups{AF_NETLINK, 0, 0, RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
    if (bind(announcements.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) != 0)
        return system_failure("netlink");
    return std::unique_ptr<Addresses>{new Addresses{loop, device_context, claims, std::move(companion),
                                                    std::move(network), std::move(announcements)}};
}

Addresses::Addresses(EventLoop& loop, rm::DeviceContext device_context, rm::GidClaims& claims, Companion companion,
                     net::Network network, Fd announcements)
    : device_context_{device_context},
      claims_{claims},
      companion_{std::move(companion)},
      network_{std::move(network)},
      announcements_{std::move(announcements)},
      watch_{loop, announcements_.get(), [this] { catch_up(); }} {
    refresh();
}

// Only the fact of an announcement matters, so one that overflowed the socket counts too.
void Addresses::catch_up() {
    bool announced = false;
    while (recv(announcements_.get(), nullptr, 0, 0) >= 0 || errno == ENOBUFS) announced = true;
    if (!announced) return;
    refresh();
    on_announcement();
}

std::optional<rm::GidTable::Entries> Addresses::read_interfaces() const {
    ifaddrs* list = nullptr;
    if (getifaddrs(&list) != 0) return std::nullopt;
    const u32 own = if_nametoindex(interface().c_str());
    std::map<u32, u16> vlans = own != 0 ? network_.vlans_on(own) : std::map<u32, u16>{};
    vlans[own] = companion_.vlan;
    rm::GidTable::Entries found;
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
        const auto address = SocketAddress::from(entry->ifa_addr);
        // An IPv4 address may have a label, as in eth0:1.
        const std::string name{entry->ifa_name, std::strcspn(entry->ifa_name, ":")};
        if (!address) continue;
        // The companion's addresses keep their indices while it is down, because QPs and address handles name those.
        if ((entry->ifa_flags & IFF_UP) == 0 && (interface().empty() || !index_of(address->gid))) continue;
        const u32 index = if_nametoindex(name.c_str());
        if (interface().empty() || vlans.contains(index))
            found.push_back({address->gid, interface().empty() ? wire::no_vlan : vlans[index], index});
    }
    freeifaddrs(list);
    return found;
}

// An address keeps its index for as long as it lasts.
void Addresses::refresh() {
    const auto present = read_interfaces();
    if (!present) return;
    const bool claiming = !interface().empty();
    rm::GidTable::Entries entries = device().gids.entries();
    for (rm::GidEntry& entry : entries) {
        if (entry.gid.is_empty() || std::ranges::count(*present, entry) != 0) continue;
        if (claiming) claims_.release(entry.gid);
        entry = {};
    }
    for (const rm::GidEntry& entry : *present) {
        if (std::ranges::count(entries, entry) != 0) continue;
        const auto index = static_cast<std::size_t>(std::ranges::find(entries, rm::GidEntry{}) - entries.begin());
        if (index == abi::limits::gids) break;
        if (const Result<> claimed = claiming ? claims_.claim(device(), entry.gid) : Result<>{}; !claimed) {
            log::warning("{}: {}", device().name, claimed.error().message);
            continue;
        }
        entries.resize(std::max(entries.size(), index + 1));
        entries[index] = entry;
    }
    if (entries == device().gids.entries()) return;
    device_context_.cores.retire(device_context_.device.gids.replace(std::move(entries)));
    on_change();
}

std::optional<u32> Addresses::index_of(const Gid& gid) const {
    const rm::GidTable::Entries& entries = device().gids.entries();
    const auto found = std::ranges::find(entries, gid, &rm::GidEntry::gid);
    if (gid.is_empty() || found == entries.end()) return std::nullopt;
    return static_cast<u32>(found - entries.begin());
}

Result<cm::Path> Addresses::path(u32 source_index, const Gid& dest) const {
    const rm::GidEntry* const source = device().gids.at(source_index);
    if (source == nullptr) return fail(Cause::bad_gid, "{}", explain({Cause::bad_gid, {source_index}}));
    if (source->gid.is_ipv4() != dest.is_ipv4()) {
        return fail(Cause::bad_gid, "{} at GID index {} cannot reach {}: they are not both IPv4 or both IPv6",
                    source->gid.text(), source_index, dest.text());
    }
    cm::Path found{source_index, source->gid, dest, device().mac, device().mtu};
    if (dest.is_multicast()) {
        found.dest_mac = wire::multicast_mac(dest);
    } else if (!index_of(dest)) {
        const auto owner = interface().empty() ? std::nullopt : claims_.owner(dest);
        PVROCE_LET(mac, owner ? Result<Mac>{owner->mac} : find_on_wire(*source, dest));
        found.dest_mac = mac;
        if (owner) found.mtu = std::min(found.mtu, owner->mtu);
    }
    return found;
}

Result<Mac> Addresses::find_on_wire(const rm::GidEntry& source, const Gid& dest) const {
    if (interface().empty() || !companion_.has_uplink) {
        return fail(Cause::no_route, "no device has the address {}: to reach {}", dest.text(),
                    interface().empty() ? "a VM or the wire, start pvroced with --tap or --netdev"
                                        : "the wire, give pvroced an uplink");
    }
    const auto hop = network_.next_hop(source.interface, source.gid, dest);
    if (!hop) return fail(Cause::no_route, "there is no route from {} to {}", source.gid.text(), dest.text());
    if (const auto mac = network_.neighbour(source.interface, *hop)) return *mac;
    return fail(Cause::neighbour_pending, "{} does not answer on {}: check the link and the address", hop->text(),
                interface());
}

Result<cm::Path> Addresses::route(const Gid& dest, u32 scope) const {
    if (const auto own = index_of(dest)) return path(*own, dest);
    // Connecting a UDP socket sends nothing.
    sockaddr_in6 address = SocketAddress{dest, wire::roce_port, scope}.to_sockaddr();
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    const Fd probe{socket(address.sin6_family, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
    if (connect(probe.get(), generic, size) == 0 && getsockname(probe.get(), generic, &size) == 0) {
        if (const auto source = index_of(SocketAddress::from(generic).value_or(SocketAddress{}).gid))
            return path(*source, dest);
    }
    return fail(Cause::no_route, "none of the device's addresses has a route to {}", dest.text());
}

}  // namespace pvroce::host
