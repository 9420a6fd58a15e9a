// The `pvroce run` commands that a process is under, by which their faults and captures find its traffic.
#pragma once

#include <algorithm>
#include <array>

#include "emu/base/text.hpp"
#include "emu/base/types.hpp"

namespace pvroce::abi {

struct Runs {
    // Holds the ids, joined by commas.
    static constexpr const char* variable = "PVROCE_RUNS";

    // Innermost first. Zero is no run.
    std::array<u32, 4> ids{};

    static Runs from_environment() {
        Runs runs;
        const char* const text = std::getenv(variable);
        const auto parts = split(text != nullptr ? text : "", ',');
        for (std::size_t at = 0; at < std::min(parts.size(), runs.ids.size()); ++at)
            runs.ids[at] = parse_number<u32>(parts[at]).value_or(0);
        return runs;
    }

    [[nodiscard]] bool empty() const { return ids[0] == 0; }
    // Zero stands for everything.
    [[nodiscard]] bool within(u32 run) const { return run == 0 || std::ranges::count(ids, run) != 0; }
};

}  // namespace pvroce::abi
