#include "client/memory/process_maps.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <array>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace pvroce::client {

std::vector<Area> read_areas(u64 until) {
    // glibc puts a small inaccessible guard below each thread's stack.
    constexpr u64 largest_guard = u64{64} << 10;
    std::vector<Area> areas;
    FILE* const file = std::fopen("/proc/self/maps", "re");
    if (file == nullptr) return areas;
    const auto own_stack = reinterpret_cast<u64>(__builtin_frame_address(0));
    char* line = nullptr;
    for (std::size_t size = 0; (areas.empty() || areas.back().end < until) && getline(&line, &size, file) > 0;) {
        Area area{};
        std::array<char, 5> flags{};
        unsigned major = 0;
        unsigned minor = 0;
        if (std::sscanf(line, "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %x:%x %lu", &area.start, &area.end, flags.data(),
                        &area.offset, &major, &minor, &area.inode) != 7) {
            break;
        }
        area.protection =
            (flags[0] == 'r' ? PROT_READ : 0) | (flags[1] == 'w' ? PROT_WRITE : 0) | (flags[2] == 'x' ? PROT_EXEC : 0);
        area.shared = flags[3] == 's';
        area.device = makedev(major, minor);
        const bool guarded = !areas.empty() && areas.back().end == area.start && areas.back().protection == PROT_NONE &&
                             area.start - areas.back().start <= largest_guard;
        area.is_stack =
            guarded || std::strstr(line, "[stack]") != nullptr || (area.start <= own_stack && own_stack < area.end);
        areas.push_back(area);
    }
    std::free(line);
    std::fclose(file);
    return areas;
}

// The folder has a link for each thread, besides its own two.
bool is_single_threaded() {
    struct stat status{};
    return stat("/proc/self/task", &status) == 0 && status.st_nlink == 3;
}

bool is_accessible(u64 address, u64 length, bool writable) {
    const u64 start = page_floor(address);
    const u64 end = page_ceiling(address + length);
    if (end <= start) return false;
    if (madvise(pointer_to(start), end - start, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0) return true;
    // Kernels before 5.14 lack that advice, and refuse it even for an empty range.
    if (madvise(pointer_to(start), 0, MADV_POPULATE_READ) == 0) return false;
    const int needed = PROT_READ | (writable ? PROT_WRITE : 0);
    return all_areas(read_areas(end), start, end,
                     [needed](const Area& area) { return (area.protection & needed) == needed; });
}

}  // namespace pvroce::client
