// One run of one seed.
#pragma once

#include "tests/sim/node.hpp"

namespace pvroce::sim {

// Throws at the first thing that is wrong.
Record simulate(u64 seed, const Mode& mode);

}  // namespace pvroce::sim
