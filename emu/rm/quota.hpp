// What one context may have.
#pragma once

#include "emu/abi/limits.hpp"

namespace pvroce::rm {

// The counts are table sizes, as in abi::limits.
struct Quota {
    u32 qps = abi::limits::qps;
    u32 cqs = abi::limits::cqs;
    u32 srqs = abi::limits::srqs;
    u32 mrs = abi::limits::mrs;
    u64 memory = abi::limits::client_memory;
};

}  // namespace pvroce::rm
