#include "emu/host/addresses.hpp"

#include <map>

#include "emu/base/log.hpp"

namespace pvroce::host {

Result<std::unique_ptr<Addresses>> Addresses::follow(EventLoop& loop, rm::DeviceContext device_context,
                                                     rm::GidClaims& claims, PairedNetdev netdev) {
    PVROCE_LET(network, net::Network::open());
    PVROCE_LET(changes, net::ChangeMonitor::open());
    return std::unique_ptr<Addresses>{
        new Addresses{loop, device_context, claims, std::move(netdev), std::move(network), std::move(changes)}};
}

Addresses::Addresses(EventLoop& loop, rm::DeviceContext device_context, rm::GidClaims& claims, PairedNetdev netdev,
                     net::Network network, net::ChangeMonitor changes)
    : device_context_{device_context},
      claims_{claims},
      netdev_{std::move(netdev)},
      network_{std::move(network)},
      changes_{std::move(changes)},
      watch_{loop, changes_.fd(), [this] { catch_up(); }} {
    refresh();
}

void Addresses::catch_up() {
    if (!changes_.take_changes()) return;
    refresh();
    on_announcement();
}

Result<rm::GidTable::Entries> Addresses::read_interfaces() const {
    PVROCE_LET(interfaces, network_.interfaces());
    PVROCE_LET(addresses, network_.addresses());
    const bool is_paired = !interface().empty();
    // The user may have given one of the interface's alternative names, which the list does not show.
    const u32 paired = network_.find(interface()).value_or(net::Interface{}).index;
    // The interfaces whose addresses are the device's, by index.
    struct Source {
        u16 vlan;
        bool is_up;
    };
    std::map<u32, Source> sources;
    for (const net::Interface& each : interfaces) {
        if (!is_paired) {
            if (each.is_up) sources[each.index] = {wire::no_vlan, true};
        } else if (each.index == paired) {
            sources[each.index] = {netdev_.vlan, each.is_up};
        } else if (each.vlan && paired != 0 && each.vlan->parent == paired) {
            sources[each.index] = {each.vlan->id, each.is_up};
        }
    }
    rm::GidTable::Entries found;
    for (const auto& [index, address] : addresses) {
        const auto source = sources.find(index);
        // A paired netdev's addresses keep their GID indices while it is down, because QPs and address handles use
        // those.
        if (source != sources.end() && (source->second.is_up || index_of(address)))
            found.push_back({address, source->second.vlan, index});
    }
    return found;
}

// An address keeps its GID index for as long as it lasts, and a new address takes the first free index.
void Addresses::refresh() {
    const auto present = read_interfaces();
    if (!present) return log::warning("{}: {}", device().name, present.error().message);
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
    if (interface().empty() || !netdev_.has_uplink) {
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
    if (const auto source = index_of(net::Network::source_for(dest, wire::roce_port, scope).value_or(Gid{})))
        return path(*source, dest);
    return fail(Cause::no_route, "none of the device's addresses has a route to {}", dest.text());
}

}  // namespace pvroce::host
