// The memory that a client has shared with the daemon, by the client's physical addresses.
#pragma once

#include <vector>

#include "emu/base/mapping.hpp"
#include "emu/base/published.hpp"

namespace pvroce::mem {

struct RamRegion {
    GuestAddress start;
    u64 size;
    // It may start before the region does, where the kernel's pages are larger than a guest's.
    Mapping mapping;
    bool has_huge_pages;
};

// One thread at a time changes it. Poll cores read it without a lock.
class SharedRam {
public:
    static constexpr std::size_t max_regions = 512;

    struct Entry {
        u64 start;
        Bytes bytes;
        std::shared_ptr<const RamRegion> region;
    };
    // To be kept until a grace period has passed.
    using OldMap = std::unique_ptr<const std::vector<Entry>>;

    Result<OldMap> map(GuestAddress start, u64 size, int fd, u64 offset);
    [[nodiscard]] OldMap unmap(const RamRegion& region);

    // As much of the range as is contiguous, or nothing.
    [[nodiscard]] Bytes find(GuestAddress address, u64 length) const {
        for (const Entry& entry : entries_.get()) {
            const u64 offset = raw(address) - entry.start;
            if (offset < entry.bytes.size())
                return {&entry.bytes[offset], std::min(length, entry.bytes.size() - offset)};
        }
        return {};
    }

    [[nodiscard]] std::shared_ptr<const RamRegion> region_at(GuestAddress address) const;
    [[nodiscard]] const std::vector<Entry>& entries() const { return entries_.get(); }
    [[nodiscard]] bool empty() const { return entries_.get().empty(); }
    [[nodiscard]] bool read(GuestAddress address, Bytes to) const;
    [[nodiscard]] bool write(GuestAddress address, ConstBytes from) const;

private:
    // Largest first, as that is where most addresses fall.
    Published<std::vector<Entry>> entries_;
};

}  // namespace pvroce::mem
