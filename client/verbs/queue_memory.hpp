// The library's side of the shared memory that holds one context's doorbells and queues. It grows by a segment when a
// queue does not fit, and gives empty segments back.
#pragma once

#include "client/link.hpp"
#include "client/verbs/free_ranges.hpp"
#include "emu/base/mapping.hpp"

namespace pvroce::client {

using abi::host::QueuePlace;

// One thread at a time allocates and releases.
class QueueMemory {
public:
    // Maps segment 0, and gives whether it could.
    [[nodiscard]] bool open(const Fd& first_segment);
    void close();
    // For a forked child. Its pointers stay harmless, but no longer lead to its parent's queues.
    void detach();
    [[nodiscard]] bool is_open() const { return segments_[0].size() != 0; }

    // Gives pages of zeros.
    Outcome<QueuePlace> allocate(Link& link, u32 pages);
    void release(Link& link, QueuePlace place);

    [[nodiscard]] u8* at(QueuePlace place, u32 page = 0) const {
        return segments_[place.segment].data() + (place.first_page + page) * page_size;
    }
    [[nodiscard]] abi::Doorbells& doorbells(u32 core) const {
        return reinterpret_cast<abi::Doorbells*>(segments_[0].data())[core];
    }
    [[nodiscard]] const abi::SharedWord& qp_status(u32 handle) const {
        return abi::word_at(segments_[0].data() + abi::host::status_offset(handle), 0);
    }

private:
    bool map_segment(u32 segment, const Fd& file, u64 bytes);
    int add_segment(Link& link, u64 least_bytes, u64 wanted_bytes);
    void remove_segment(Link& link, u32 segment);

    // They change under the ProcessLock, so that a forked child finds them whole.
    std::array<Mapping, abi::host::most_segments> segments_;
    u64 mapped_bytes_ = 0;
    FreeRanges free_;
    // An empty segment, or 0. It is kept so that making and destroying one queue does not map and unmap each time.
    u32 spare_ = 0;
};

}  // namespace pvroce::client
