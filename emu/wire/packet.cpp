#include "emu/wire/packet.hpp"

namespace pvroce::wire {
namespace {

// The length of the whole IP packet, or 0 unless it is one unfragmented UDP datagram without options.
u32 ip_length(const u8* ip, u16 ether_type) {
    if (ether_type == ether_type_ipv4) {
        const bool fragment = (load_big<u16>(ip + 6) & 0x3fff) != 0;
        return ip[0] == 0x45 && !fragment && ip[9] == protocol_udp ? load_big<u16>(ip + 2) : 0;
    }
    const bool plain = ether_type == ether_type_ipv6 && ip[0] >> 4 == 6 && ip[6] == protocol_udp;
    return plain ? load_big<u16>(ip + 4) + ipv6_size : 0;
}

// Whether two frames have the same first `size` bytes, which is from 48 to 80. The last block overlaps the one before.
bool start_alike(const u8* one, const u8* other, std::size_t size) {
    using Block [[gnu::vector_size(16)]] = u64;
    const auto difference_at = [&](std::size_t at) { return load<Block>(one + at) ^ load<Block>(other + at); };
    Block difference = difference_at(0) | difference_at(16) | difference_at(32) | difference_at(size - sizeof(Block));
    if (size > 64) difference |= difference_at(48);
    return (difference[0] | difference[1]) == 0;
}

}  // namespace

Cause parse(ConstBytes frame, Packet& packet, const KnownIcrc& known) {
    if (frame.size() < ethernet_size + vlan_tag_size + ipv4_size) return Cause::malformed_frame;
    const LinkHeader link = link_header_of(frame.data());
    const u8* const ip = &frame[link.size];
    const bool ipv4 = link.ether_type == ether_type_ipv4;
    const u32 ip_size = ipv4 ? ipv4_size : ipv6_size;
    const u32 length = ip_length(ip, link.ether_type);
    if (length < ip_size + udp_size + bth_size + icrc_size || length > frame.size() - link.size) {
        return Cause::malformed_frame;
    }

    const u8* const udp = ip + ip_size;
    if (load_big<u16>(udp + 2) != roce_port || load_big<u16>(udp + 4) != length - ip_size)
        return Cause::malformed_frame;
    const u8* const end = ip + length - icrc_size;
    const bool is_known = known.packet.data() == ip && known.packet.size() == length - icrc_size;
    const u8* const bth = udp + udp_size;
    const u32 standard = is_known ? known.value : icrc({ip, end});
    if (standard != load<u32>(end)) [[unlikely]] {
        if (soft_roce_flush_icrc({bth, end}, standard) != load<u32>(end)) return Cause::bad_icrc;
    }

    const OpcodeInfo info = opcodes[bth[0]];
    const u32 padding = bth[1] >> 4 & 3;
    const u32 version = bth[1] & 15;
    const auto size = static_cast<u32>(end - bth);
    const u32 overhead = info.header_size + padding;
    if (info.kind == Kind::invalid || version != 0 || size % 4 != 0 || size < overhead ||
        size - overhead > (info.carries_payload() ? largest_path_mtu : 0)) {
        return Cause::malformed_frame;
    }

    read_headers(bth, packet.headers);
    packet.payload = {bth + info.header_size, size - overhead};
    packet.frame = frame;
    packet.ip = ip;
    packet.vlan = link.vlan;
    packet.ipv4 = ipv4;
    packet.is_congested = ecn_of(ip, ipv4) == ecn::congested;
    return Cause::none;
}

bool parse_like(ConstBytes frame, Packet& packet, const KnownIcrc& known) {
    constexpr u32 psn_offset = 8;
    if (frame.size() != packet.frame.size()) return false;
    const u8* const model = packet.frame.data();
    const u8* const ip = frame.data() + (packet.ip - model);
    if (known.packet.data() != ip || packet.ip + known.packet.size() != packet.icrc_position()) return false;
    const std::size_t bth_offset = packet.ip - model + (packet.ipv4 ? ipv4_size : ipv6_size) + udp_size;
    if (!start_alike(frame.data(), model, bth_offset + psn_offset) ||
        known.value != load<u32>(ip + known.packet.size())) {
        return false;
    }
    const u8* const bth = &frame[bth_offset];
    packet.payload = {frame.data() + (packet.payload.data() - model), packet.payload.size()};
    packet.frame = frame;
    packet.ip = ip;
    read_headers(bth, packet.headers);
    return true;
}

}  // namespace pvroce::wire
