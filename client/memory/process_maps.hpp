// This process's mappings, from /proc.
#pragma once

#include <sys/types.h>

#include <vector>

#include "emu/base/types.hpp"

namespace pvroce::client {

struct Area {
    u64 start;
    u64 end;
    int protection;
    bool shared;
    // The main stack, or what looks like a thread's.
    bool is_stack;
    u64 offset;
    dev_t device;
    ino_t inode;
};

// In order, up to the one that holds or follows `until`.
std::vector<Area> read_areas(u64 until = ~u64{0});

bool is_single_threaded();

// Whether all of a range is mapped with that access. It faults the pages in, as pinning would.
bool is_accessible(u64 address, u64 length, bool writable);

inline void* pointer_to(u64 address) { return reinterpret_cast<void*>(address); }  // NOLINT(performance-no-int-to-ptr)
constexpr u64 page_floor(u64 address) { return address & ~(page_size - 1); }
constexpr u64 page_ceiling(u64 address) { return page_floor(address + page_size - 1); }

// Whether the areas that pass `test` leave no gap from `start` to `end`.
template <class Test>
bool all_areas(const std::vector<Area>& areas, u64 start, u64 end, Test test) {
    for (const Area& area : areas) {
        if (start < end && area.start <= start && start < area.end && test(area)) start = area.end;
    }
    return start >= end;
}

}  // namespace pvroce::client
