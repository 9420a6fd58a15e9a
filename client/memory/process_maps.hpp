// This process's mappings, from /proc.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string_view>
#include <vector>

#include "client/memory/page_calls.hpp"

namespace pvroce::client {

inline constexpr std::string_view moved_pages_file_name = "pvroce-memory";

enum class Backing : u8 {
    anonymous,
    // The main stack, or what looks like a thread's.
    stack,
    // A file that the library has moved pages to.
    moved,
    // A device, or the rings of io_uring or AIO. Each can be made to read and write the process's pages directly.
    device,
    file,
};

struct Area {
    u64 start;
    u64 end;
    int protection;
    bool shared;
    Backing backing;
    u64 offset;
    dev_t device;
    ino_t inode;

    [[nodiscard]] u64 length() const { return end - start; }
    [[nodiscard]] bool holds_own_stack() const {
        const auto frame = reinterpret_cast<u64>(__builtin_frame_address(0));
        return start <= frame && frame < end;
    }
};

// Gives nothing for the lines of smaps that describe an area further.
std::optional<Area> parse_area(std::string_view line);

// In order, up to the one that holds or follows `until`. Empty if /proc cannot be read.
std::vector<Area> read_areas(u64 until = ~u64{0});

// Whether all of a range is mapped with that access. It faults the pages in, as pinning would.
bool is_accessible(u64 address, u64 length, bool writable);

// Whether the areas that pass `test` leave no gap from `start` to `end`.
template <class Test>
bool all_areas(const std::vector<Area>& areas, u64 start, u64 end, Test test) {
    for (const Area& area : areas) {
        if (start < end && area.start <= start && start < area.end && test(area)) start = area.end;
    }
    return start >= end;
}

}  // namespace pvroce::client
