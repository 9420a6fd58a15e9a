#include "daemon/bridge/vlan_learner.hpp"

namespace pvroce::daemon {
namespace {

constexpr std::size_t most_addresses = 4 * abi::limits::gids;

// The sender's own address, if the packet announces or asks for one.
std::optional<Gid> announced_address(u16 ether_type, ConstBytes packet) {
    constexpr std::size_t arp_size = 28;
    constexpr std::size_t discovery_size = wire::ipv6_size + 24;
    constexpr u8 protocol_icmp = 58;
    constexpr u8 solicitation = 135;
    constexpr u8 advertisement = 136;
    if (ether_type == wire::ether_type_arp && packet.size() >= arp_size) return Gid::from_ipv4(&packet[14]);
    if (ether_type != wire::ether_type_ipv6 || packet.size() < discovery_size || packet[6] != protocol_icmp)
        return std::nullopt;
    const u8 type = packet[wire::ipv6_size];
    if (type != solicitation && type != advertisement) return std::nullopt;
    // Duplicate address detection has no source, and asks for the address that is about to be the sender's.
    const auto source = load<Gid>(&packet[8]);
    return type == solicitation && !source.is_empty() ? source : load<Gid>(&packet[wire::ipv6_size + 8]);
}

}  // namespace

void VlanLearner::learn(ConstBytes frame) {
    const auto link = wire::read_link_header(frame);
    const auto address = link ? announced_address(link->ether_type, frame.subspan(link->size)) : std::nullopt;
    // An interface has the same link-local address on all of its VLANs, so that address tells nothing.
    if (!address || address->is_link_local() || device_.vlan_of({*address}) == link->vlan) return;
    std::map<Gid, u16> vlans = device_.learnt_vlans.get();
    const bool is_full = vlans.size() == most_addresses;
    // Each change waits for the poll cores, so a guest must not be able to make them without end.
    if ((is_full || vlans.contains(*address)) && !changes_.allow()) return;
    if (is_full) vlans.erase(vlans.begin());
    vlans[*address] = link->vlan;
    cores_.retire(device_.learnt_vlans.replace(std::move(vlans)));
}

}  // namespace pvroce::daemon
