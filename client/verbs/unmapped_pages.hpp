// Which pages the program may have unmapped or protected. The library copies small messages itself, and must not fault
// on them, yet cannot afford a system call to ask. So the hooks on munmap() and its kin record each change here.
// Nothing takes a lock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "emu/base/bytes.hpp"
#include "emu/mem/kernel_page.hpp"

namespace pvroce::client {

class UnmappedPages {
public:
    // In place of a time, for an MR of on-demand paging, whose pages need not have been there when it was registered.
    static constexpr u64 never_checked = ~u64{0};

    // The count of changes so far. None is counted before the first call, so other programs pay nothing.
    u64 now() {
        u64 count = 0;
        return changes_.compare_exchange_strong(count, 1) ? 1 : count;
    }

    void note_change(u64 address, u64 length) {
        if (changes_.load(std::memory_order_relaxed) == 0 || length == 0) return;
        const u64 change = ++changes_;
        const u64 size = mem::kernel_page_size();
        const u64 pages = std::min<u64>(divide_up(length, size), slots_.size());
        for (u64 i = 0; i < pages; ++i) {
            Slot& slot = slots_[(address / size + i) % slots_.size()];
            slot.probed_page.store(0, std::memory_order_relaxed);
            // Another thread may have stored a later change.
            for (u64 seen = slot.changed_at; seen < change && !slot.changed_at.compare_exchange_weak(seen, change);)
                continue;
        }
    }

    // Whether bytes that were readable at `then`, or writable, still are. `probe` asks the kernel that about an
    // address, and is called once for a page that is in doubt.
    template <class Probe>
    bool still_accessible(u64 address, u64 length, u64 then, Probe probe, bool writes = false) {
        if (changes_.load(std::memory_order_relaxed) == then) return true;
        const int shift = std::countr_zero(mem::kernel_page_size());
        for (u64 page = address >> shift; page << shift < address + length; ++page) {
            Slot& slot = slots_[page % slots_.size()];
            if (slot.changed_at <= then && then != never_checked) continue;
            const u64 probed = 2 * page + (writes ? 1 : 0);
            if (const u64 known = slot.probed_page; known == probed || known == (probed | 1)) continue;
            if (!probe(page << shift)) return false;
            slot.probed_page = probed;
        }
        return true;
    }

private:
    // Shared by the pages whose numbers are equal modulo the table's size.
    struct Slot {
        std::atomic<u64> changed_at;
        // Twice the number of one that has been probed since, plus one if it is writable.
        std::atomic<u64> probed_page;
    };

    alignas(cache_line) std::atomic<u64> changes_;
    alignas(cache_line) std::array<Slot, 16384> slots_;
};

inline constinit UnmappedPages unmapped_pages{};

}  // namespace pvroce::client
