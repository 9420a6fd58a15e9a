// The driver's side of a ring in contiguous memory.
#pragma once

#include <algorithm>

#include "emu/abi/ring.hpp"

namespace pvroce::abi {

class DriverRing {
public:
    DriverRing() = default;
    DriverRing(u8* header, IndexOffsets offsets, u8* slots, u32 depth, u32 stride)
        : producer_{&word_at(header, offsets.producer)},
          consumer_{&word_at(header, offsets.consumer)},
          slots_{slots},
          depth_{depth},
          stride_{stride} {}

    [[nodiscard]] u32 depth() const { return depth_; }
    [[nodiscard]] u32 stride() const { return stride_; }
    [[nodiscard]] u8* slot(u32 count) const { return slots_ + std::size_t{count & (depth_ - 1)} * stride_; }
    [[nodiscard]] SharedWord& producer() const { return *producer_; }
    [[nodiscard]] SharedWord& consumer() const { return *consumer_; }

    // Work rings: the driver produces.
    bool has_room() { return tail - head < depth_ || tail - refresh_head() < depth_; }
    // The device read the slots last, and a store to one would otherwise wait for its cache.
    u8* claim_slot() {
        constexpr u32 ahead = 4;
        if (tail + ahead - head < depth_) {
            for (u32 at = 0; at < std::min(stride_, 3 * cache_line); at += cache_line)
                prefetch_for_write(slot(tail + ahead) + at);
        }
        return slot(tail++);
    }
    u32 refresh_head() { return head += ring_index(consumer_->load(std::memory_order_acquire) - head, depth_); }
    void publish_tail() const { producer_->store(ring_index(tail, depth_), std::memory_order_release); }

    // Completion rings: the driver consumes.
    bool has_entry() { return head != tail || head != refresh_tail(); }
    u32 refresh_tail() { return tail += ring_index(producer_->load(std::memory_order_acquire) - tail, depth_); }
    void publish_head() const { consumer_->store(ring_index(head, depth_), std::memory_order_release); }

    void clear() {
        head = tail = 0;
        publish_tail();
        publish_head();
    }

    u32 head = 0;
    u32 tail = 0;

private:
    SharedWord* producer_ = nullptr;
    SharedWord* consumer_ = nullptr;
    u8* slots_ = nullptr;
    u32 depth_ = 0;
    u32 stride_ = 0;
};

}  // namespace pvroce::abi
