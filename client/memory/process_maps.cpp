#include "client/memory/process_maps.hpp"

#include <sys/sysmacros.h>

#include <algorithm>

#include "client/memory/proc_reader.hpp"

namespace pvroce::client {
namespace {

Backing backing_of(std::string_view name, ino_t inode) {
    const auto is_among = [name](std::initializer_list<std::string_view> prefixes) {
        return std::ranges::any_of(prefixes, [name](std::string_view prefix) { return name.starts_with(prefix); });
    };
    if (name == "[stack]") return Backing::stack;
    if (is_among({"/dev/shm/", "/dev/zero", "/dev/hugepages"})) return Backing::file;
    if (is_among({"/dev/", "anon_inode:", "/[aio]", "socket:"})) return Backing::device;
    if (const auto memfd = field_of(name, "/memfd:"); memfd && memfd->starts_with(moved_pages_file_name))
        return Backing::moved;
    return inode == 0 ? Backing::anonymous : Backing::file;
}

// glibc puts a small inaccessible guard below each thread's stack.
bool is_guard_of(const Area& below, const Area& area) {
    constexpr u64 largest_guard = u64{64} << 10;
    return below.end == area.start && below.protection == PROT_NONE && below.length() <= largest_guard;
}

}  // namespace

std::optional<Area> parse_area(std::string_view line) {
    const std::size_t dash = line.find_first_not_of("0123456789abcdef");
    if (dash == std::string_view::npos || line[dash] != '-') return std::nullopt;
    Area area{};
    area.start = take_number(line, 16);
    area.end = take_number(line, 16);
    if (line.size() < 4) return std::nullopt;
    area.protection =
        (line[0] == 'r' ? PROT_READ : 0) | (line[1] == 'w' ? PROT_WRITE : 0) | (line[2] == 'x' ? PROT_EXEC : 0);
    area.shared = line[3] == 's';
    line.remove_prefix(4);
    area.offset = take_number(line, 16);
    const u64 major_number = take_number(line, 16);
    area.device = makedev(major_number, take_number(line, 16));
    area.inode = take_number(line);
    area.backing = backing_of(line.substr(std::min(line.find_first_not_of(' '), line.size())), area.inode);
    return area;
}

std::vector<Area> read_areas(u64 until) {
    std::vector<Area> areas;
    ProcReader maps{ProcFile::maps};
    while (areas.empty() || areas.back().end < until) {
        const auto line = maps.next_line();
        if (!line) break;
        auto area = parse_area(*line);
        if (!area) return {};
        if (area->backing == Backing::anonymous &&
            (area->holds_own_stack() || (!areas.empty() && is_guard_of(areas.back(), *area)))) {
            area->backing = Backing::stack;
        }
        areas.push_back(*area);
    }
    if (maps.has_failed()) return {};
    return areas;
}

bool is_accessible(u64 address, u64 length, bool writable) {
    if (length == 0) return true;
    const u64 start = page_floor(address);
    const u64 end = page_ceiling(address + length);
    if (end <= start) return false;
    if (page_calls::advise(start, end - start, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ)) return true;
    // Kernels before 5.14 lack that advice, and refuse it even for an empty range.
    if (page_calls::advise(start, 0, MADV_POPULATE_READ)) return false;
    const int needed = PROT_READ | (writable ? PROT_WRITE : 0);
    return all_areas(read_areas(end), start, end,
                     [needed](const Area& area) { return (area.protection & needed) == needed; });
}

}  // namespace pvroce::client
