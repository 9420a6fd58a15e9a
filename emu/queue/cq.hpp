// A completion queue as the data path sees it, and the events that lead from it to its client.
#pragma once

#include "emu/abi/pvrdma/verbs.hpp"
#include "emu/queue/shared_ring.hpp"

namespace pvroce::queue {

// How the device tells a client's driver that something happened. Any thread may call it.
class EventSink {
public:
    virtual ~EventSink() = default;
    virtual void notify_cq(u32 handle, u32 channel) = 0;
    virtual void raise(abi::Event event, u32 handle) = 0;
};

struct Cq {
    u32 handle = 0;
    SharedRing ring;
    abi::SharedWord* arm = nullptr;
    EventSink* events = nullptr;
    u32 channel = 0;
    // The arms that the unpublished entries satisfy; 0 when there are none.
    u32 staged = 0;
    bool failed = false;
    bool has_timestamps = false;
    // Whether abi::kept_entries() counts against the depth.
    bool library_keeps_entries = false;

    [[nodiscard]] bool is_full() const {
        const u64 kept = library_keeps_entries ? abi::kept_entries(*arm).load(std::memory_order_relaxed) : 0;
        return ring.tail - ring.head + kept >= ring.depth();
    }
};

}  // namespace pvroce::queue
