// Copies by system call are gathered over a run of packets, so one can fail after later packets have been taken.
// No client and no peer has heard of those yet, so the QP goes back to where it stood before the failed copy.
#pragma once

#include "emu/base/types.hpp"

namespace pvroce::roce {

// Whose memory a packet's payload goes to.
enum class Target : u8 { receive, write, response };

// A QP, just before a packet's payload is copied.
struct Checkpoint {
    // The bytes that earlier packets of the run have deferred.
    u64 deferred;
    Target target;
    u32 send_cq_tail;
    u32 recv_cq_tail;
    u32 sq_head;
    // Of the SRQ, if the QP has one.
    u32 rq_head;

    // The responder's.
    Psn expected;
    u32 msn;
    u32 reply_count;
    bool has_receive;
    u64 receive_id;
};

}  // namespace pvroce::roce
