// Copies, for a forked child, of pages that have to stay shared in the parent.
#pragma once

#include <span>

#include "client/memory/area_settings.hpp"

namespace pvroce::client {

// They are kept off the heap, which may itself be among those pages. It is a plain value for the same reason: the
// forking thread keeps it in its own storage.
class ForkSnapshots {
public:
    void take(const std::vector<Area>& areas);
    // In the parent.
    void drop();
    // In the child.
    void install();

private:
    struct Snapshot {
        Area area;
        AreaSettings settings;
        u64 copy;
    };

    std::span<Snapshot> snapshots_;
};

}  // namespace pvroce::client
