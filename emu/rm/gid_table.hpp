// A device's addresses.
#pragma once

#include <algorithm>
#include <vector>

#include "emu/base/address.hpp"
#include "emu/base/published.hpp"
#include "emu/wire/ethernet.hpp"

namespace pvroce::rm {

struct GidEntry {
    Gid gid;
    u16 vlan = wire::no_vlan;
    // The host interface that has the address, for the host device.
    u32 interface = 0;

    bool operator==(const GidEntry&) const = default;
};

// One thread at a time changes it. Poll cores read it without a lock.
class GidTable {
public:
    using Entries = std::vector<GidEntry>;

    [[nodiscard]] const GidEntry* at(u32 index) const {
        const Entries& all = entries();
        return index < all.size() && !all[index].gid.is_empty() ? &all[index] : nullptr;
    }

    // The entry at that index, if a packet can go from it to `destination`.
    [[nodiscard]] const GidEntry* source_for(u32 index, const Gid& destination) const {
        const GidEntry* const entry = at(index);
        return entry != nullptr && entry->gid.is_ipv4() == destination.is_ipv4() ? entry : nullptr;
    }

    [[nodiscard]] bool holds(const Gid& gid) const {
        return std::ranges::any_of(entries(), [&gid](const GidEntry& entry) { return entry.gid == gid; });
    }

    [[nodiscard]] const Entries& entries() const { return entries_.get(); }

    // The caller keeps the result until a grace period has passed.
    [[nodiscard]] std::unique_ptr<const Entries> replace(Entries all) { return entries_.replace(std::move(all)); }

private:
    Published<Entries> entries_;
};

}  // namespace pvroce::rm
