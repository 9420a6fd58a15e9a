// How a poll core is handed frames, and woken.
#pragma once

#include <rte_mbuf.h>

#include <atomic>

#include "emu/base/fd.hpp"
#include "emu/base/types.hpp"
#include "pmd/ring.hpp"

namespace pvroce::pmd {

struct Mailbox {
    static constexpr unsigned size = 256;
    // Frames that one core keeps for another whose inbox is full. Only those that cannot be held back come near it.
    static constexpr unsigned most_waiting = 320;

    struct Delivery {
        enum class Kind : u32 {
            frame,
            // A fault asks that the QP be failed.
            failure,
            // A QP has timed out, and asks its peer's core whether answers for it are still waiting there. The
            // question and the report queue behind the frames, so every frame that was on its way has arrived first.
            backlog_query,
            backlog_waiting,
            backlog_none,
        };
        struct Address {
            u32 device;
            Qpn qpn;
        };

        rte_mbuf* buffer;
        Address to;
        Kind kind = Kind::frame;
        // Of a query.
        Address from{};
    };

    void wake() {
        std::atomic_thread_fence(std::memory_order_seq_cst);
        if (asleep.load() && asleep.exchange(false)) eventfd_write(wakeup.get(), 1);
    }

    Fd wakeup;
    Ring<Delivery> inbox{size};
    alignas(64) std::atomic<bool> asleep{false};
};

}  // namespace pvroce::pmd
