// A data-path fault, on its way to be explained by the control thread.
#pragma once

#include "emu/base/qp_error.hpp"
#include "emu/base/types.hpp"

namespace pvroce::diag {

struct Incident {
    QpError error;
    u64 client;
    Qpn qpn;
};

}  // namespace pvroce::diag
