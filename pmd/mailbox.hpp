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

    struct Delivery {
        // Without a frame, a fault asks that the QP be failed.
        rte_mbuf* buffer;
        u32 station;
        Qpn qpn;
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
