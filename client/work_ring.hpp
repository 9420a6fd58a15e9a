// The driver's side of a send queue, a receive queue or an SRQ.
#pragma once

#include "client/forks.hpp"
#include "emu/abi/driver_ring.hpp"

namespace pvroce::client {

struct WorkRing : abi::DriverRing {
    void lay(const abi::DriverRing& ring, u32 sge_limit) {
        static_cast<abi::DriverRing&>(*this) = ring;
        max_sges = sge_limit;
    }

    // Publishes, and orders that before the look at the status word that follows.
    void publish_and_fence() const { producer().store(abi::ring_index(tail, depth())); }

    QueueLock lock;
    u32 max_sges = 0;
    // For an SRQ: the limit that was last armed. The daemon takes the receives below it, because it raises the event.
    std::atomic<u32> limit{0};
};

}  // namespace pvroce::client
