// Lists of guest pages, and the two-level directories that drivers describe them with.
#pragma once

#include "emu/mem/shared_ram.hpp"

namespace pvroce::mem {

// Atomic, because fast registration rewrites a list that another core may be reading.
using PageList = std::vector<std::atomic<GuestAddress>>;

// Fills `pages`, and returns whether the directory and every page that it lists lie in RAM. It allocates nothing.
[[nodiscard]] bool read_page_directory(const SharedRam& ram, GuestAddress directory,
                                       std::span<std::atomic<GuestAddress>> pages);

// Refuses an impossible count before it allocates.
Result<PageList> load_page_list(const SharedRam& ram, GuestAddress directory, u64 count);

}  // namespace pvroce::mem
