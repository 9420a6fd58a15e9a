// Makes text safe to paste into another program's syntax.
#pragma once

#include <algorithm>
#include <cctype>
#include <string>

namespace pvroce::apps {

inline std::string replace_all(std::string_view text, char letter, std::string_view replacement) {
    std::string result;
    for (const char each : text) result += each == letter ? replacement : std::string_view{&each, 1};
    return result;
}

inline std::string shell_quoted(const std::string& word) {
    const bool plain = std::ranges::all_of(word, [](char letter) {
        return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
               std::string_view{"-_.,=:/"}.find(letter) != std::string_view::npos;
    });
    return plain ? word : "'" + replace_all(word, '\'', R"('\'')") + "'";
}

}  // namespace pvroce::apps
