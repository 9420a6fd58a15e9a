// The socket buffer in which a port's packets wait for their poll core. What does not fit is dropped, so the QPs that
// use the port share its room. RoCE cannot tell a sender the size of its peer's buffer, so that is taken to equal ours.
#pragma once

#include <algorithm>
#include <atomic>
#include <utility>

#include "emu/roce/tunables.hpp"

namespace pvroce::roce::requester {

class ReceiveBuffer {
public:
    // A QP uses the buffer while it has WQEs in flight.
    class Use {
    public:
        Use() = default;
        Use(const Use&) = delete;
        Use& operator=(const Use&) = delete;
        ~Use() { end(); }

        void begin(ReceiveBuffer& buffer) {
            buffer_ = &buffer;
            buffer.users_.fetch_add(1, std::memory_order_relaxed);
        }

        void end() {
            if (buffer_ == nullptr) return;
            set_outstanding(0, 0);
            std::exchange(buffer_, nullptr)->users_.fetch_sub(1, std::memory_order_relaxed);
        }

        void set_outstanding(u32 packets, u32 path_mtu) {
            const u64 now = u64{packets} * cost(path_mtu);
            if (buffer_ != nullptr && now != taken_)
                buffer_->taken_.fetch_add(now - std::exchange(taken_, now), std::memory_order_relaxed);
        }

    private:
        friend ReceiveBuffer;
        ReceiveBuffer* buffer_ = nullptr;
        u64 taken_ = 0;
    };

    // The packets that a QP may have on their way: an equal share, or less while others still have more than theirs.
    // `own` is null if it has no WQE in flight yet.
    [[nodiscard]] u32 share(u32 path_mtu, const Use* own) const {
        // Linux gives the room of packets that have been read back only once they add up to a quarter of the buffer.
        const u64 room = bytes.load(std::memory_order_relaxed) / 4 * 3;
        const u32 users = users_.load(std::memory_order_relaxed) + (own == nullptr ? 1 : 0);
        const u64 by_others = taken_.load(std::memory_order_relaxed) - (own != nullptr ? own->taken_ : 0);
        const u64 allowed = std::min(room / std::max(users, 1U), room - std::min(room, by_others));
        return std::max(static_cast<u32>(allowed) / cost(path_mtu), tunables::smallest_congested_window);
    }

    // As SO_RCVBUF reports it.
    std::atomic<u32> bytes{0};

private:
    // Linux charges a lone packet for its whole allocation, which is a power of two, and for its own bookkeeping.
    static u32 cost(u32 path_mtu) { return 2 * path_mtu + 512; }

    std::atomic<u32> users_{0};
    std::atomic<u64> taken_{0};
};

}  // namespace pvroce::roce::requester
