// Random numbers that a peer cannot work out from those that it has seen.
#pragma once

#include <sys/random.h>
#include <unistd.h>

#include <cstdlib>

#include "emu/base/types.hpp"

namespace pvroce {

inline u64 unguessable_number() {
    u64 number = 0;
    // Going on would hand out a key that anyone knows.
    if (TEMP_FAILURE_RETRY(getrandom(&number, sizeof number, 0)) != sizeof number) std::abort();
    return number;
}

}  // namespace pvroce
