// A checked view of a received RoCEv2 frame.
#pragma once

#include "emu/base/cause.hpp"
#include "emu/wire/ethernet.hpp"
#include "emu/wire/headers.hpp"
#include "emu/wire/icrc.hpp"

namespace pvroce::wire {

struct alignas(cache_line) Packet {
    Headers headers;
    ConstBytes payload;
    ConstBytes frame;
    const u8* ip = nullptr;
    u16 vlan = no_vlan;
    bool ipv4 = false;
    // Whether it has an ECN mark.
    bool is_congested = false;

    [[nodiscard]] Gid source() const { return ipv4 ? Gid::from_ipv4(ip + 12) : load<Gid>(ip + 8); }
    [[nodiscard]] Gid dest() const { return ipv4 ? Gid::from_ipv4(ip + 16) : load<Gid>(ip + 24); }
    // Where the ICRC is: after the payload and its padding.
    [[nodiscard]] const u8* icrc_position() const { return payload.data() + (payload.size() + 3) / 4 * 4; }

    [[nodiscard]] bool travels(const Gid& from, const Gid& to) const {
        if (!ipv4) return source() == from && dest() == to;
        return to.is_ipv4() && load<u32>(ip + 12) == load<u32>(from.ipv4()) &&
               load<u32>(ip + 16) == load<u32>(to.ipv4());
    }
};

// Checks every length and the ICRC. Bytes after the IP packet, such as Ethernet padding, are ignored.
// A FLUSH may have either the standard ICRC or Soft-RoCE's.
// `known` saves working the ICRC out, if it is that of just these bytes.
Cause parse(ConstBytes frame, Packet& packet, const KnownIcrc& known = {});

// Header prediction. `packet` is that of an earlier frame which is still there. If this frame has the same length and
// the same bytes up to its PSN, as the packets of a stream do, every check but the ICRC's would come out the same.
// Then, if `known` is its ICRC, `packet` becomes this frame's. Otherwise it returns false, and parse() has to decide.
bool parse_like(ConstBytes frame, Packet& packet, const KnownIcrc& known);

// A frame that is yet to be checked, from its BTH on. Empty if it is too short to have one.
inline ConstBytes peek_transport(ConstBytes frame) {
    const auto link = read_link_header(frame);
    if (!link) return {};
    const u32 bth = link->size + (link->ether_type == ether_type_ipv4 ? ipv4_size : ipv6_size) + udp_size;
    return frame.size() < bth + bth_size ? ConstBytes{} : frame.subspan(bth);
}

// For a frame that has a BTH.
inline Psn peek_psn(ConstBytes frame) { return Psn{load_big<u32>(&peek_transport(frame)[8])}; }

inline std::optional<Qpn> peek_dest_qp(ConstBytes frame) {
    const ConstBytes transport = peek_transport(frame);
    if (transport.empty()) return std::nullopt;
    return Qpn{load_big<u32>(&transport[4]) & mask_24_bits};
}

}  // namespace pvroce::wire
