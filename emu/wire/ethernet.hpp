// Ethernet, IP and UDP, as far as RoCEv2 needs them.
#pragma once

#include "emu/base/address.hpp"

namespace pvroce::wire {

inline constexpr u32 ethernet_size = 14;
inline constexpr u32 vlan_tag_size = 4;
inline constexpr u32 ipv4_size = 20;
inline constexpr u32 ipv6_size = 40;
inline constexpr u32 udp_size = 8;
inline constexpr u32 icrc_size = 4;
// From Ethernet to UDP.
inline constexpr u32 longest_headers = ethernet_size + vlan_tag_size + ipv6_size + udp_size;

inline constexpr u16 ether_type_ipv4 = 0x0800;
inline constexpr u16 ether_type_arp = 0x0806;
inline constexpr u16 ether_type_vlan = 0x8100;
inline constexpr u16 ether_type_ipv6 = 0x86dd;
inline constexpr u8 protocol_udp = 17;
inline constexpr u16 roce_port = 4791;
inline constexpr u16 no_vlan = 0xffff;

inline constexpr u32 largest_path_mtu = 4096;
// IPv6, UDP, the BTH, a RETH, immediate data and the ICRC.
inline constexpr u32 largest_overhead = ipv6_size + udp_size + 12 + 16 + 4 + icrc_size;
inline constexpr u32 largest_frame = ethernet_size + vlan_tag_size + largest_overhead + largest_path_mtu;

// The largest path MTU whose packets fit an interface's MTU, or 0.
constexpr u32 path_mtu_for_link(u32 link_mtu) {
    if (link_mtu < 256 + largest_overhead) return 0;
    return std::min(std::bit_floor(link_mtu - largest_overhead), largest_path_mtu);
}

inline Mac destination_mac(const u8* frame) { return load<Mac>(frame); }
inline Mac source_mac(const u8* frame) { return load<Mac>(frame + 6); }

struct LinkHeader {
    u16 ether_type;
    u16 vlan;
    u32 size;
};

// The frame has room for a VLAN tag.
inline LinkHeader link_header_of(const u8* frame) {
    const auto type = load_big<u16>(&frame[12]);
    if (type != ether_type_vlan) return LinkHeader{type, no_vlan, ethernet_size};
    const auto vlan = static_cast<u16>(load_big<u16>(&frame[14]) & 0xfff);
    // VLAN 0 carries only a priority.
    return LinkHeader{load_big<u16>(&frame[16]), vlan == 0 ? no_vlan : vlan, ethernet_size + vlan_tag_size};
}

inline std::optional<LinkHeader> read_link_header(ConstBytes frame) {
    if (frame.size() < ethernet_size + vlan_tag_size) return std::nullopt;
    return link_header_of(frame.data());
}

// Whether a frame is UDP to the RoCEv2 port, well-formed or not.
inline bool is_roce(ConstBytes frame) {
    const auto link = read_link_header(frame);
    if (!link || frame.size() < link->size + ipv4_size) return false;
    const u8* const ip = &frame[link->size];
    u32 udp = link->size;
    if (link->ether_type == ether_type_ipv4 && ip[9] == protocol_udp && (load_big<u16>(ip + 6) & 0x1fff) == 0) {
        udp += (ip[0] & 15U) * 4;
    } else if (link->ether_type == ether_type_ipv6 && ip[6] == protocol_udp) {
        udp += ipv6_size;
    } else {
        return false;
    }
    return frame.size() >= udp + 4 && load_big<u16>(&frame[udp + 2]) == roce_port;
}

// Adds big-endian 16-bit words, an odd last byte included.
inline u32 sum_words(ConstBytes bytes) {
    u32 sum = bytes.size() % 2 != 0 ? u32{bytes.back()} << 8 : 0;
    for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) sum += load_big<u16>(&bytes[at]);
    return sum;
}

constexpr u16 finish_checksum(u32 sum) {
    sum = (sum & 0xffff) + (sum >> 16);
    return static_cast<u16>(~(sum + (sum >> 16)));
}

// The low two bits of the traffic class.
namespace ecn {
inline constexpr u8 capable = 0b10;
inline constexpr u8 congested = 0b11;
}  // namespace ecn

inline u8 ecn_of(const u8* ip, bool is_ipv4) { return (is_ipv4 ? ip[1] : ip[1] >> 4) & ecn::congested; }
inline u8 ecn_of(const u8* ip) { return ecn_of(ip, ip[0] >> 4 == 4); }

inline void set_ipv4_checksum(u8* ip) {
    store<u16>(ip + 10, 0);
    store_big<u16>(ip + 10, finish_checksum(sum_words({ip, (ip[0] & 15U) * 4})));
}

// Marks a RoCE frame as having met congestion, unless its sender would not react. The ICRC leaves those bits out.
inline bool mark_congestion(Bytes frame) {
    const LinkHeader link = *read_link_header(frame);
    u8* const ip = &frame[link.size];
    if (ecn_of(ip) == 0) return false;
    ip[1] |= link.ether_type == ether_type_ipv4 ? ecn::congested : ecn::congested << 4;
    if (link.ether_type == ether_type_ipv4) set_ipv4_checksum(ip);
    return true;
}

inline Mac multicast_mac(const Gid& group) {
    const auto& bytes = group.bytes;
    if (group.is_ipv4()) return {{0x01, 0x00, 0x5e, static_cast<u8>(bytes[13] & 0x7f), bytes[14], bytes[15]}};
    return {{0x33, 0x33, bytes[12], bytes[13], bytes[14], bytes[15]}};
}

}  // namespace pvroce::wire
