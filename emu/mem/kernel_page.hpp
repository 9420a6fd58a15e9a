// The kernel's page, which is the unit of mmap() and its kin. It has 16 or 64 KiB on many Arm and POWER machines.
// `page_size` is PVRDMA's page, which always has 4,096 bytes.
#pragma once

#include <unistd.h>

#include "emu/base/types.hpp"

namespace pvroce::mem {

// It makes no system call and takes no lock, so signal handlers and the posting path may use it.
inline u64 kernel_page_size() { return static_cast<u64>(getpagesize()); }

inline u64 page_floor(u64 address) { return address & ~(kernel_page_size() - 1); }
inline u64 page_ceiling(u64 address) { return page_floor(address + kernel_page_size() - 1); }

}  // namespace pvroce::mem
