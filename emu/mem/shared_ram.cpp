#include "emu/mem/shared_ram.hpp"

#include <sys/stat.h>

#include <algorithm>

#include "emu/base/fail.hpp"
#include "emu/mem/kernel_page.hpp"

namespace pvroce::mem {

Result<SharedRam::OldMap> SharedRam::map(GuestAddress start, u64 size, int fd, u64 offset) {
    std::vector<Entry> entries = entries_.get();
    if (entries.size() >= max_regions) return fail(Cause::limit_reached, "more than {} RAM regions", max_regions);
    if (size == 0 || (raw(start) | size | offset) % page_size != 0) {
        return fail(Cause::bad_argument, "the RAM region at {:#x} is not whole pages", raw(start));
    }
    struct stat file{};
    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode) || !contains(0, static_cast<u64>(file.st_size), offset, size)) {
        return fail(Cause::bad_argument, "the RAM region at {:#x} lies outside its file", raw(start));
    }
    const u64 lead = offset - page_floor(offset);
    PVROCE_LET(mapping, Mapping::shared(fd, offset - lead, lead + size));
    // A client's memory would swamp a core dump, and is not ours to show.
    madvise(mapping.data(), mapping.size(), MADV_DONTDUMP);
    const Bytes bytes{mapping.data() + lead, size};
    const auto smaller =
        std::ranges::find_if(entries, [size](const Entry& entry) { return entry.bytes.size() < size; });
    struct statfs system{};
    const bool is_huge = fstatfs(fd, &system) == 0 && system.f_type == HUGETLBFS_MAGIC;
    entries.insert(
        smaller, {raw(start), bytes, std::make_shared<RamRegion>(RamRegion{start, size, std::move(mapping), is_huge})});
    return entries_.replace(std::move(entries));
}

SharedRam::OldMap SharedRam::unmap(const RamRegion& region) {
    std::vector<Entry> entries = entries_.get();
    std::erase_if(entries, [&region](const Entry& entry) { return entry.region.get() == &region; });
    return entries_.replace(std::move(entries));
}

std::shared_ptr<const RamRegion> SharedRam::region_at(GuestAddress address) const {
    for (const Entry& entry : entries_.get()) {
        if (raw(address) - entry.start < entry.bytes.size()) return entry.region;
    }
    return nullptr;
}

bool SharedRam::read(GuestAddress address, Bytes to) const {
    const Bytes from = find(address, to.size());
    if (from.size() != to.size()) return false;
    std::ranges::copy(from, to.begin());
    return true;
}

bool SharedRam::write(GuestAddress address, ConstBytes from) const {
    const Bytes to = find(address, from.size());
    if (from.size() != to.size()) return false;
    std::ranges::copy(from, to.begin());
    return true;
}

}  // namespace pvroce::mem
