#include "emu/wire/ipv4_id.hpp"

#include "emu/wire/ethernet.hpp"

namespace pvroce::wire {
namespace {

// Polynomials modulo that of CRC-32, with their bits reflected as in the CRC's register: bit 31 is the constant term.
namespace crc32 {

constexpr u32 polynomial = 0xedb8'8320;
constexpr u32 one = 1U << 31;

constexpr u32 times_x(u32 value) { return value >> 1 ^ ((value & 1) != 0 ? polynomial : 0); }
constexpr u32 over_x(u32 value) { return (value & one) != 0 ? (value ^ polynomial) << 1 | 1 : value << 1; }

constexpr u32 product(u32 left, u32 right) {
    u32 sum = 0;
    for (; left != 0; left <<= 1, right = times_x(right)) sum ^= (left & one) != 0 ? right : 0;
    return sum;
}

}  // namespace crc32

// The id is the first half of the IP header's second word.
constexpr u32 id_offset = 4;

// By the number of words that the CRC covers.
struct IdWeights {
    static constexpr u32 rows = largest_frame / 4 + 1;

    IdWeights() {
        u32 power = crc32::one;
        u32 reciprocal = crc32::one;
        for (u32 words = id_offset / 4; words < rows; ++words) {
            // The register takes the id's high byte first, and each byte's low bit first.
            u32 term = power;
            for (u32 bit = 32; bit-- != 0; term = crc32::times_x(term)) {
                if (bit < 16) of_bit[words][bit ^ 8] = term;
            }
            inverse[words] = reciprocal;
            power = term;
            for (u32 bit = 0; bit < 32; ++bit) reciprocal = crc32::over_x(reciprocal);
        }
    }

    // What each bit of the id adds to the ICRC.
    std::array<std::array<u32, 16>, rows> of_bit{};
    // Takes a share of the ICRC back to the word that holds the id.
    std::array<u32, rows> inverse{};
};

const IdWeights& id_weights() {
    static const IdWeights made;
    return made;
}

}  // namespace

u32 icrc_difference(u16 id_difference, u32 covered) {
    const auto& of_bit = id_weights().of_bit[covered / 4];
    u32 sum = 0;
    for (u32 bits = id_difference; bits != 0; bits &= bits - 1) sum ^= of_bit[std::countr_zero(bits)];
    return sum;
}

std::optional<u16> id_difference(u32 icrc_difference, u32 covered) {
    const u32 word = crc32::product(icrc_difference, id_weights().inverse[covered / 4]);
    return word >> 16 == 0 ? std::optional{swap_bytes(static_cast<u16>(word))} : std::nullopt;
}

void renumber(Bytes packet, u16 id) {
    const u16 former = load_big<u16>(&packet[id_offset]);
    if (former == id) return;
    const auto covered = static_cast<u32>(packet.size() - icrc_size);
    store_big<u16>(&packet[id_offset], id);
    store(&packet[covered], load<u32>(&packet[covered]) ^ icrc_difference(former ^ id, covered));
    set_ipv4_checksum(packet.data());
}

}  // namespace pvroce::wire
