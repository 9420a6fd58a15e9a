#include "emu/wire/offloads.hpp"

#include <vector>

namespace pvroce::wire {
namespace {

constexpr u32 tcp_size = 20;

// The checksum field holds the sum of the pseudo-header.
void finish_transport_checksum(const Offloads& offloads, Bytes frame) {
    const u16 checksum = finish_checksum(sum_words(frame.subspan(offloads.checksum_start)));
    // To UDP, zero would mean that there is none.
    store_big<u16>(&frame[offloads.checksum_start + offloads.checksum_offset], checksum != 0 ? checksum : 0xffff);
}

void fit_headers(Bytes segment, const LinkHeader& link, u32 tcp_offset, u16 number) {
    constexpr u32 protocol_tcp = 6;
    u8* const ip = &segment[link.size];
    const bool ipv4 = link.ether_type == ether_type_ipv4;
    if (ipv4) {
        store_big<u16>(ip + 2, static_cast<u16>(segment.size() - link.size));
        store_big<u16>(ip + 4, load_big<u16>(ip + 4) + number);
        set_ipv4_checksum(ip);
    } else {
        store_big<u16>(ip + 4, static_cast<u16>(segment.size() - link.size - ipv6_size));
    }
    const ConstBytes addresses = ipv4 ? ConstBytes{ip + 12, 8} : ConstBytes{ip + 8, 32};
    const u32 sum = sum_words(addresses) + protocol_tcp + static_cast<u32>(segment.size() - tcp_offset);
    store_big<u16>(&segment[tcp_offset + 16], ~finish_checksum(sum));
}

bool cut_tcp(const Offloads& offloads, ConstBytes frame, const std::function<void(ConstBytes)>& emit) {
    constexpr u8 only_on_last = 0x09;
    constexpr u8 only_on_first = 0x80;
    const auto link = read_link_header(frame);
    const u32 tcp = offloads.checksum_start;
    if (!link || offloads.segment_size == 0 || frame.size() < std::max(tcp + tcp_size, link->size + ipv6_size))
        return false;
    const u32 ip_size =
        link->ether_type == ether_type_ipv4 ? std::max((frame[link->size] & 15U) * 4, ipv4_size) : ipv6_size;
    const u32 headers = tcp + std::max((frame[tcp + 12] >> 4) * 4U, tcp_size);
    if (tcp < link->size + ip_size || headers > frame.size() || offloads.checksum_offset != 16) return false;

    std::vector<u8> segment;
    u16 number = 0;
    for (ConstBytes rest = frame.subspan(headers); !rest.empty(); ++number) {
        const ConstBytes payload = rest.first(std::min<std::size_t>(rest.size(), offloads.segment_size));
        rest = rest.subspan(payload.size());
        segment.assign(frame.begin(), frame.begin() + headers);
        segment.insert(segment.end(), payload.begin(), payload.end());
        store_big<u32>(&segment[tcp + 4], load_big<u32>(&frame[tcp + 4]) + u32{number} * offloads.segment_size);
        segment[tcp + 13] &= ~((rest.empty() ? 0 : only_on_last) | (number == 0 ? 0 : only_on_first));
        fit_headers(segment, *link, tcp, number);
        finish_transport_checksum(offloads, segment);
        emit(segment);
    }
    return true;
}

}  // namespace

bool finish_offloads(const Offloads& offloads, Bytes frame, const std::function<void(ConstBytes)>& emit) {
    constexpr u8 tcp_over_ipv4 = 1;
    constexpr u8 tcp_over_ipv6 = 4;
    constexpr u8 uses_ecn = 0x80;
    if (const u8 kind = offloads.segmentation & ~uses_ecn; kind != 0)
        return (kind == tcp_over_ipv4 || kind == tcp_over_ipv6) && cut_tcp(offloads, frame, emit);
    if ((offloads.flags & Offloads::needs_checksum) != 0) {
        if (offloads.checksum_start + offloads.checksum_offset + sizeof(u16) > frame.size()) return false;
        finish_transport_checksum(offloads, frame);
    }
    emit(frame);
    return true;
}

}  // namespace pvroce::wire
