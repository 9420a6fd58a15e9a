#include "emu/wire/neighbours.hpp"

#include <algorithm>

namespace pvroce::wire {
namespace {

using SpeaksFor = std::function<bool(const Gid&)>;

void append(std::vector<u8>& frame, std::initializer_list<ConstBytes> parts) {
    for (const ConstBytes part : parts) frame.insert(frame.end(), part.begin(), part.end());
}

bool answer_arp(ConstBytes request, const Mac& mac, const SpeaksFor& speaks_for, std::vector<u8>& frame) {
    constexpr std::size_t size = 28;
    // Ethernet and IPv4, their lengths, and the operation.
    constexpr std::array<u8, 8> asks{0, 1, 8, 0, 6, 4, 0, 1};
    constexpr std::array<u8, 8> answers{0, 1, 8, 0, 6, 4, 0, 2};
    if (request.size() < size || !std::ranges::equal(request.first(asks.size()), asks)) return false;
    const Gid target = Gid::from_ipv4(&request[24]);
    if (load<u32>(&request[14]) == 0 || Gid::from_ipv4(&request[14]) == target || !speaks_for(target)) return false;
    append(frame, {answers, mac.bytes, request.subspan(24, 4), request.subspan(8, 10)});
    return true;
}

bool answer_discovery(ConstBytes request, const Mac& mac, const SpeaksFor& speaks_for, std::vector<u8>& frame) {
    constexpr u8 protocol_icmp = 58;
    constexpr u8 solicitation = 135;
    constexpr u8 advertisement = 136;
    constexpr u8 size = 32;
    constexpr u8 solicited = 0x40;
    constexpr u8 overrides = 0x20;
    if (request.size() < ipv6_size + 24 || request[6] != protocol_icmp || request[ipv6_size] != solicitation)
        return false;
    const auto source = load<Gid>(&request[8]);
    const auto target = load<Gid>(&request[ipv6_size + 8]);
    if (source.is_empty() || source == target || target.is_ipv4() || !speaks_for(target)) return false;
    constexpr std::array<u8, 8> ip{0x60, 0, 0, 0, 0, size, protocol_icmp, 255};
    constexpr std::array<u8, 8> icmp{advertisement, 0, 0, 0, solicited | overrides, 0, 0, 0};
    constexpr std::array<u8, 2> link_address_option{2, 1};
    const std::size_t start = frame.size();
    append(frame, {ip, target.bytes, source.bytes, icmp, target.bytes, link_address_option, mac.bytes});
    const u32 sum = sum_words(ConstBytes{frame}.subspan(start + ip.size())) + size + protocol_icmp;
    store_big<u16>(&frame[start + ipv6_size + 2], finish_checksum(sum));
    return true;
}

}  // namespace

std::vector<u8> answer_neighbour(ConstBytes frame, const Mac& mac, const SpeaksFor& speaks_for) {
    const auto link = read_link_header(frame);
    if (!link || (link->ether_type != ether_type_arp && link->ether_type != ether_type_ipv6)) return {};
    std::vector<u8> answer;
    append(answer, {source_mac(frame.data()).bytes, mac.bytes, frame.subspan(12, link->size - 12)});
    const auto fill = link->ether_type == ether_type_arp ? answer_arp : answer_discovery;
    if (!fill(frame.subspan(link->size), mac, speaks_for, answer)) answer.clear();
    return answer;
}

}  // namespace pvroce::wire
