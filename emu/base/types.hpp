// Integer types that must not be mixed up.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <type_traits>

namespace pvroce {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

enum class Qpn : u32 { gsi = 1, multicast = 0xffffff };
enum class Key : u32 {};
enum class GuestAddress : u64 {};

template <class Enum>
constexpr std::underlying_type_t<Enum> raw(Enum value) {
    return static_cast<std::underlying_type_t<Enum>>(value);
}

constexpr GuestAddress operator+(GuestAddress address, u64 offset) { return GuestAddress{raw(address) + offset}; }

inline constexpr u32 mask_24_bits = 0xffffff;
inline constexpr u64 page_size = 4096;

constexpr u64 divide_up(u64 value, u64 unit) { return value / unit + (value % unit != 0 ? 1 : 0); }

// Whether [address, address + length) lies in [start, start + size), for any values, without overflow.
constexpr bool contains(u64 start, u64 size, u64 address, u64 length) {
    return address >= start && length <= size && address - start <= size - length;
}

// A 24-bit packet sequence number. Order holds between numbers less than half the space apart.
class Psn {
public:
    constexpr Psn() = default;
    constexpr explicit Psn(u32 value) : value_{value & mask_24_bits} {}

    [[nodiscard]] constexpr u32 value() const { return value_; }
    constexpr Psn operator+(u32 count) const { return Psn{value_ + count}; }
    constexpr Psn& operator+=(u32 count) { return *this = *this + count; }
    [[nodiscard]] constexpr Psn previous() const { return Psn{value_ - 1}; }
    constexpr std::int32_t operator-(Psn other) const {
        return static_cast<std::int32_t>((value_ - other.value_) << 8) >> 8;
    }
    constexpr bool operator==(const Psn&) const = default;
    constexpr auto operator<=>(Psn other) const { return (*this - other) <=> 0; }

private:
    u32 value_ = 0;
};

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = std::chrono::nanoseconds;
inline constexpr Time never = Time::max();

}  // namespace pvroce
