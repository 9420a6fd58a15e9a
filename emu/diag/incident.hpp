// A data-path fault, on its way to be explained by the control thread.
#pragma once

#include "emu/base/fault.hpp"
#include "emu/base/types.hpp"

namespace pvroce::diag {

struct Incident {
    Fault fault;
    u64 client;
    Qpn qpn;
};

}  // namespace pvroce::diag
