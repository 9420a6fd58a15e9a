// The start of a page that a host program maps for each context, at a random address that no other process has, and
// no later image of this one. The daemon touches it ahead of each copy: see mem::ProcessMemory.
#pragma once

#include <atomic>

#include "emu/base/types.hpp"

namespace pvroce {

struct GuardPage {
    // Random, so that the daemon knows that it has found the right process.
    u64 token;
    // What each copy reads or writes first.
    u8 scratch;
    // The daemon sets this if the kernel lets it use process_vm_writev().
    std::atomic<u8> reached_by_pid;
    // The daemon sets this when the context has ended, and it will touch none of the program's memory again.
    std::atomic<u8> released;
};
static_assert(sizeof(GuardPage) == 16);

}  // namespace pvroce
