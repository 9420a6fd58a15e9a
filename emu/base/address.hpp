// Ethernet addresses and GIDs.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "emu/base/bytes.hpp"

namespace pvroce {

struct Mac {
    std::array<u8, 6> bytes{};

    static std::optional<Mac> parse(std::string_view text);
    [[nodiscard]] std::string text() const;
    [[nodiscard]] bool is_group() const { return (bytes[0] & 1) != 0; }
    // The modified EUI-64, in network order.
    [[nodiscard]] u64 guid() const;
    auto operator<=>(const Mac&) const = default;
    // The default would call memcmp().
    bool operator==(const Mac& other) const {
        return load<u32>(bytes.data()) == load<u32>(other.bytes.data()) &&
               load<u16>(&bytes[4]) == load<u16>(&other.bytes[4]);
    }
};

// An IPv6 address, or an IPv4 address mapped into one.
struct Gid {
    std::array<u8, 16> bytes{};

    static Gid from_ipv4(const u8* address) {
        Gid gid{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}};
        std::memcpy(&gid.bytes[12], address, 4);
        return gid;
    }
    static std::optional<Gid> parse(const std::string& text);

    [[nodiscard]] std::string text() const;
    [[nodiscard]] bool is_ipv4() const { return load<u64>(bytes.data()) == 0 && load<u32>(&bytes[8]) == 0xffff0000; }
    [[nodiscard]] bool is_empty() const { return *this == Gid{}; }
    [[nodiscard]] bool is_multicast() const { return is_ipv4() ? bytes[12] >> 4 == 0xe : bytes[0] == 0xff; }
    [[nodiscard]] bool is_link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }
    [[nodiscard]] bool is_loopback() const {
        return is_ipv4() ? bytes[12] == 127 : *this == Gid{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
    }
    [[nodiscard]] const u8* ipv4() const { return &bytes[12]; }
    bool operator==(const Gid& other) const { return std::memcmp(bytes.data(), other.bytes.data(), 16) == 0; }
    bool operator<(const Gid& other) const { return bytes < other.bytes; }
};

struct Prefix {
    Gid address;
    unsigned bits = 128;

    // Takes an address with an optional "/length".
    static std::optional<Prefix> parse(std::string_view text);
    // Takes one or more, joined by "+".
    static std::optional<std::vector<Prefix>> parse_list(std::string_view text);
    [[nodiscard]] bool holds(const Gid& gid) const;
    bool operator==(const Prefix&) const = default;
};

}  // namespace pvroce
