// The unused parts of an address space. It takes from the smallest that fits, and joins neighbours.
#pragma once

#include <map>
#include <set>

#include "emu/base/types.hpp"

namespace pvroce::client {

class FreeRanges {
public:
    // Gives the start.
    std::optional<u64> take(u64 length) {
        const auto found = by_length_.lower_bound({length, 0});
        if (found == by_length_.end()) return std::nullopt;
        const auto [available, start] = *found;
        remove(start);
        if (available != length) insert(start + length, available - length);
        return start;
    }

    // Gives the length of the free range that it has become part of.
    u64 give(u64 start, u64 length) {
        if (by_start_.contains(start + length)) length += remove(start + length);
        if (const auto next = by_start_.lower_bound(start); next != by_start_.begin()) {
            if (const auto [before, its_length] = *std::prev(next); before + its_length == start) {
                length += remove(before);
                start = before;
            }
        }
        insert(start, length);
        return length;
    }

    // Takes the whole of the free range that begins at `start`, and gives its length.
    u64 remove(u64 start) {
        const u64 length = by_start_.extract(start).mapped();
        by_length_.erase({length, start});
        return length;
    }

private:
    void insert(u64 start, u64 length) {
        by_start_.emplace(start, length);
        by_length_.emplace(length, start);
    }

    std::map<u64, u64> by_start_;
    // Each is a length and a start.
    std::set<std::pair<u64, u64>> by_length_;
};

}  // namespace pvroce::client
