// What a key names, an MR or a memory window, as the data path sees it.
#pragma once

#include "emu/base/spin_lock.hpp"
#include "emu/mem/layout.hpp"

namespace pvroce::queue {

// A protection domain. A key works only for QPs with the very same object.
struct Pd {
    u32 handle;
};

enum class RegionKind : u8 { normal, fast, window_type1, window_type2 };

// What a key allows: an entry of what an HCA calls its memory protection table (MPT).
struct MptEntry {
    bool valid = false;
    Key key{};
    u32 access = 0;
    // The MR behind a window, and the only QP that a type 2 window works on.
    Key parent{};
    Qpn qpn{};
    u64 start = 0;
    u64 length = 0;
    // Where `start` lies in the layout, or for a window in its MR.
    u64 position = 0;
};

struct Region {
    RegionKind kind = RegionKind::normal;
    // Guards the MPT entry of the kinds that work requests change.
    mutable SpinLock lock;
    // For those kinds, the poll cores that have passed the checks and may still be copying.
    mutable std::atomic<u32> users{0};
    Pd* pd = nullptr;
    MptEntry mpt;
    mem::Layout layout;
    std::atomic<u32> bound_windows{0};

    [[nodiscard]] bool is_window() const { return kind >= RegionKind::window_type1; }
};

}  // namespace pvroce::queue
