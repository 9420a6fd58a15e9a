// The socket buffer in which a port's packets wait for their poll core. What does not fit is dropped, so the QPs that
// use the port share its room. RoCE cannot tell a sender the size of its peer's buffer, so that is taken to equal ours.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "emu/roce/tunables.hpp"

namespace pvroce::roce::requester {

struct ReceiveBuffer {
    struct Leave {
        void operator()(ReceiveBuffer* buffer) const { buffer->users.fetch_sub(1, std::memory_order_relaxed); }
    };
    // A QP holds one while it has WQEs in flight.
    using Use = std::unique_ptr<ReceiveBuffer, Leave>;

    Use use() {
        users.fetch_add(1, std::memory_order_relaxed);
        return Use{this};
    }

    // The packets that each user may have on their way.
    [[nodiscard]] u32 share(u32 path_mtu) const {
        // Linux charges a lone packet for its whole allocation, which is a power of two, and for its own bookkeeping.
        const u32 cost = 2 * path_mtu + 512;
        // It gives the room of packets that have been read back only once they add up to a quarter of the buffer.
        const u32 room = bytes.load(std::memory_order_relaxed) / 4 * 3;
        return std::max(room / cost / std::max(users.load(std::memory_order_relaxed), 1U),
                        tunables::smallest_congested_window);
    }

    // As SO_RCVBUF reports it.
    std::atomic<u32> bytes{0};
    std::atomic<u32> users{0};
};

}  // namespace pvroce::roce::requester
