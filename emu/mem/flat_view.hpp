// A guest's scattered pages side by side in the daemon's address space, as a card needs them to register an MR.
#pragma once

#include <functional>

#include "emu/mem/layout.hpp"

namespace pvroce::mem {

// Whether no part of the range has been unmapped.
[[nodiscard]] bool is_mapped(MrCursor place, u64 length);

// The longest view that can be had of pages of which no two are neighbours.
[[nodiscard]] u64 longest_flat_view();

// Calls `use` with the view, which then goes. It may first wait for other threads' views to go.
Result<> with_flat_view(MrCursor place, u64 length, const std::function<Result<>(Bytes)>& use);

}  // namespace pvroce::mem
