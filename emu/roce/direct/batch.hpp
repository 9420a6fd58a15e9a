// What one visit moves between two QPs of a core without frames.
#pragma once

#include "emu/queue/request.hpp"
#include "emu/roce/tunables.hpp"

namespace pvroce::roce {

struct DirectBatch {
    static constexpr u32 most_bytes = 256 << 10;

    // One or more whole packets of a request.
    struct Segment {
        const queue::Opcode* opcode;
        // The request's place in the send queue, where the segment starts in it, and the PSN after the segment.
        u32 index;
        u32 offset;
        Psn end;
        bool is_last;
        bool solicited;
        u32 word;
        queue::Range remote;
        // In the memory that it comes from, or in `staging`.
        ConstBytes payload;
    };

    std::array<Segment, tunables::burst> segments;
    alignas(cache_line) std::array<u8, most_bytes> staging;
};

}  // namespace pvroce::roce
