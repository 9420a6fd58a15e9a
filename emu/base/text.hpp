// Handling of text that users supply.
#pragma once

#include <bit>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pvroce {

// The size in bytes of the first character, or 0 if that is a control character or not UTF-8.
inline std::size_t plain_character_size(std::string_view text) {
    const auto lead = static_cast<unsigned char>(text[0]);
    if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
    const auto size = static_cast<std::size_t>(std::countl_one(lead));
    if (size < 2 || size > 4 || size > text.size()) return 0;
    char32_t code = lead & (0x7f >> size);
    for (const char next : text.substr(1, size - 1)) {
        if ((next & 0xc0) != 0x80) return 0;
        code = code << 6 | (next & 0x3f);
    }
    const char32_t least = size == 2 ? 0xa0 : size == 3 ? 0x800 : 0x1'0000;
    return code >= least && code <= 0x10'ffff && (code < 0xd800 || code > 0xdfff) ? size : 0;
}

// Spells out control characters and stray bytes, so that text cannot forge a log line or steer a terminal.
inline std::string printable(std::string_view text) {
    constexpr std::string_view digits = "0123456789abcdef";
    std::string result;
    while (!text.empty()) {
        const std::size_t size = plain_character_size(text);
        const auto byte = static_cast<unsigned char>(text[0]);
        result += size != 0 ? std::string{text.substr(0, size)}
                            : std::string{'\\', 'x', digits[byte >> 4], digits[byte & 15]};
        text.remove_prefix(std::max<std::size_t>(size, 1));
    }
    return result;
}

inline std::vector<std::string_view> split(std::string_view text, char separator) {
    std::vector<std::string_view> parts;
    for (std::size_t end = 0; (end = text.find(separator)) != std::string_view::npos; text.remove_prefix(end + 1)) {
        parts.push_back(text.substr(0, end));
    }
    parts.push_back(text);
    return parts;
}

// Fails unless the whole text is one number that fits.
template <class Number>
std::optional<Number> parse_number(std::string_view text, int base = 10) {
    Number value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
    if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
    return value;
}

}  // namespace pvroce
