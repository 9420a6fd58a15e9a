#include "emu/base/address.hpp"

#include <arpa/inet.h>

#include <cstdio>

#include "emu/base/text.hpp"

namespace pvroce {

std::optional<Mac> Mac::parse(std::string_view text) {
    const auto parts = split(text, ':');
    Mac mac;
    if (parts.size() != mac.bytes.size()) return std::nullopt;
    for (std::size_t i = 0; i < parts.size(); ++i) {
        const auto byte = parse_number<u8>(parts[i], 16);
        if (!byte || parts[i].size() != 2) return std::nullopt;
        mac.bytes[i] = *byte;
    }
    return mac;
}

std::string Mac::text() const {
    std::array<char, 18> text{};
    std::snprintf(text.data(), text.size(), "%02x:%02x:%02x:%02x:%02x:%02x", bytes[0], bytes[1], bytes[2], bytes[3],
                  bytes[4], bytes[5]);
    return text.data();
}

u64 Mac::guid() const {
    const std::array<u8, 8> eui{
        static_cast<u8>(bytes[0] ^ 2), bytes[1], bytes[2], 0xff, 0xfe, bytes[3], bytes[4], bytes[5]};
    return load<u64>(eui.data());
}

std::optional<Gid> Gid::parse(const std::string& text) {
    Gid gid;
    if (inet_pton(AF_INET, text.c_str(), gid.bytes.data()) == 1) return from_ipv4(gid.bytes.data());
    if (inet_pton(AF_INET6, text.c_str(), gid.bytes.data()) == 1) return gid;
    return std::nullopt;
}

std::string Gid::text() const {
    std::array<char, INET6_ADDRSTRLEN> text{};
    return inet_ntop(is_ipv4() ? AF_INET : AF_INET6, is_ipv4() ? ipv4() : bytes.data(), text.data(), text.size());
}

std::optional<Prefix> Prefix::parse(std::string_view text) {
    const auto parts = split(text, '/');
    const auto address = Gid::parse(std::string{parts[0]});
    if (!address || parts.size() > 2) return std::nullopt;
    const unsigned width = address->is_ipv4() ? 32 : 128;
    const auto length = parts.size() == 2 ? parse_number<unsigned>(parts[1]) : width;
    if (!length || *length > width) return std::nullopt;
    return Prefix{*address, 128 - width + *length};
}

std::optional<std::vector<Prefix>> Prefix::parse_list(std::string_view text) {
    std::vector<Prefix> all;
    for (const std::string_view part : split(text, '+')) {
        const auto prefix = parse(trimmed(part));
        if (!prefix) return std::nullopt;
        all.push_back(*prefix);
    }
    return all;
}

bool Prefix::holds(const Gid& gid) const {
    const unsigned whole = bits / 8;
    if (std::memcmp(gid.bytes.data(), address.bytes.data(), whole) != 0) return false;
    return bits % 8 == 0 || (gid.bytes[whole] ^ address.bytes[whole]) >> (8 - bits % 8) == 0;
}

}  // namespace pvroce
