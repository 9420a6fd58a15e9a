#include "client/memory/fork_snapshots.hpp"

namespace pvroce::client {
namespace {

// Gives the copy's address, or 0.
u64 copy_of(const Area& area) {
    // Through a second mapping if need be, because the program's own must stay as it is.
    const bool is_readable = (area.protection & PROT_READ) != 0;
    const OwnedPages view = is_readable ? OwnedPages{} : OwnedPages::anonymous(area.length(), PROT_NONE);
    if (view && page_calls::duplicate(area.start, area.length(), view.start()))
        mprotect(pointer_to(view.start()), area.length(), PROT_READ);
    const u64 source = is_readable ? area.start : view.start();
    if (!page_calls::advise(source, area.length(), MADV_POPULATE_READ)) return 0;
    const u64 copy = page_calls::map(0, area.length(), read_write, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE);
    if (copy != 0) page_calls::copy(source, area.length(), copy);
    return copy;
}

}  // namespace

void ForkSnapshots::take(const std::vector<Area>& areas) {
    const u64 list = page_calls::map(0, areas.size() * sizeof(Snapshot), read_write, MAP_PRIVATE | MAP_ANONYMOUS);
    if (list == 0) return;
    snapshots_ = {static_cast<Snapshot*>(pointer_to(list)), areas.size()};
    for (std::size_t i = 0; i < areas.size(); ++i) {
        const AreaSettings settings = AreaSettings::of(areas[i]).value_or(AreaSettings{});
        snapshots_[i] = {areas[i], settings, settings.is_inherited() ? copy_of(areas[i]) : 0};
    }
}

void ForkSnapshots::drop() {
    for (const Snapshot& snapshot : snapshots_) {
        if (snapshot.copy != 0) page_calls::unmap(snapshot.copy, snapshot.area.length());
    }
    page_calls::unmap(reinterpret_cast<u64>(snapshots_.data()), snapshots_.size_bytes());
    snapshots_ = {};
}

void ForkSnapshots::install() {
    for (auto& [area, settings, copy] : snapshots_) {
        if (copy != 0 && settings.apply(copy, area.length(), area.protection) &&
            page_calls::move(copy, area.length(), area.start)) {
            copy = 0;
        }
    }
    drop();
}

}  // namespace pvroce::client
