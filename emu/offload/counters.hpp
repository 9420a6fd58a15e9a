// What an offloaded device counts, besides what every device does.
#pragma once

#include "emu/diag/counters.hpp"

namespace pvroce::offload {

struct Counters {
    diag::Counter posted_sends;
    diag::Counter posted_receives;
    std::atomic<u64> mads_sent{0};
    std::atomic<u64> mads_received{0};
    std::atomic<u64> mads_dropped{0};
};

}  // namespace pvroce::offload
