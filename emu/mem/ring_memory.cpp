#include "emu/mem/ring_memory.hpp"

#include <algorithm>

#include "emu/base/fail.hpp"
#include "emu/mem/page_list.hpp"

namespace pvroce::mem {

Result<RingMemory> RingMemory::from_directory(const SharedRam& ram, GuestAddress directory, u32 count) {
    PVROCE_LET(pages, load_page_list(ram, directory, count));
    RingMemory memory;
    memory.pages_.reserve(count);
    for (const auto& page : pages) memory.add(ram, page);
    return memory;
}

Result<RingMemory> RingMemory::from_range(const SharedRam& ram, GuestAddress start, u32 count) {
    // As many as a page directory can list.
    constexpr u32 most_pages = 512 * 512;
    const Bytes bytes = ram.find(start, count * page_size);
    if (count == 0 || count > most_pages || raw(start) % page_size != 0 || bytes.size() != count * page_size) {
        return fail(Cause::bad_page_directory, "{} pages at {:#x} are not in shared memory", count, raw(start));
    }
    RingMemory memory;
    memory.pages_.reserve(count);
    for (u32 i = 0; i < count; ++i) memory.pages_.push_back(&bytes[i * page_size]);
    memory.regions_.push_back(ram.region_at(start));
    return memory;
}

void RingMemory::add(const SharedRam& ram, GuestAddress page) {
    pages_.push_back(ram.find(page, page_size).data());
    if (auto region = ram.region_at(page); !lies_in(*region)) regions_.push_back(std::move(region));
}

bool RingMemory::lies_in(const RamRegion& region) const {
    return std::ranges::any_of(regions_, [&region](const auto& held) { return held.get() == &region; });
}

}  // namespace pvroce::mem
