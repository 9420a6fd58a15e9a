// Waits until another program's thread can no longer be in a copy that began before its guard was cleared.
#pragma once

#include <sys/types.h>

#include "emu/abi/host/direct.hpp"

namespace pvroce::direct {

// Returns once the thread that the guard names has left its copy, or is stopped, dead or asleep somewhere else. If it
// goes on later, it finds the guard cleared.
void await_copy(pid_t process, const abi::direct::Guard& guard);

}  // namespace pvroce::direct
