#include "emu/wire/icrc.hpp"

#include <isa-l/crc.h>

#include "emu/wire/ethernet.hpp"
#include "emu/wire/opcode.hpp"

namespace pvroce::wire {
namespace {

// Eight bytes of ones stand in for InfiniBand's local route header.
constexpr std::size_t prefix_size = 8;

// Ones mark the fields that a router or switch may change.
template <std::size_t IpSize>
constexpr auto variant_fields = [] {
    std::array<u8, prefix_size + IpSize + udp_size + bth_size> mask{};
    const auto set = [&mask](std::size_t at, std::size_t count) { std::fill_n(&mask[at], count, 0xff); };
    set(0, prefix_size);
    if (IpSize == ipv4_size) {
        set(prefix_size + 1, 1);
        set(prefix_size + 8, 1);
        set(prefix_size + 10, 2);
    } else {
        mask[prefix_size] = 0x0f;
        set(prefix_size + 1, 3);
        set(prefix_size + 7, 1);
    }
    set(prefix_size + IpSize + 6, 2);
    set(prefix_size + IpSize + udp_size + 4, 1);
    return mask;
}();

template <std::size_t IpSize>
u32 masked_crc(ConstBytes packet) {
    auto headers = variant_fields<IpSize>;
    constexpr std::size_t covered = headers.size() - prefix_size;
    for (std::size_t i = 0; i < covered; ++i) headers[prefix_size + i] |= packet[i];
    const u32 crc = crc32_gzip_refl(0, headers.data(), headers.size());
    return crc32_gzip_refl(crc, packet.data() + covered, packet.size() - covered);
}

}  // namespace

u32 icrc(ConstBytes packet) {
    return packet[0] >> 4 == 4 ? masked_crc<ipv4_size>(packet) : masked_crc<ipv6_size>(packet);
}

}  // namespace pvroce::wire
