// The transport's state for the side of a QP that is sent requests. What it has to do with client memory and receives
// is the executor's, in queue::Target.
#pragma once

#include <vector>

#include "emu/wire/opcode.hpp"

namespace pvroce::roce::responder {

// What is kept of a request that awaits a response, so that it can be answered, and answered again.
struct Resource {
    // The PSNs that the request takes.
    Psn first;
    Psn end;
    // The PSNs that are being answered, which a repeated READ can narrow, and the next of them to be sent.
    Psn start;
    Psn stop;
    Psn next;
    u32 msn;
    // The address of the bytes at `start`, or an atomic's result.
    u64 value;
    Key rkey;
    // The bytes from `start` to `stop`.
    u32 length;
    wire::Kind kind;
    // Whether its last response has been sent at least once.
    bool was_answered;
};

struct State {
    [[nodiscard]] bool owes_responses() const { return unanswered != resource_count; }
    [[nodiscard]] bool has_output() const { return syndrome_due.has_value() || owes_responses(); }
    Resource& resource(u32 count) { return resources[count & (resources.size() - 1)]; }

    // The PSN that is expected next, and the count of messages that have completed.
    Psn epsn;
    u32 msn = 0;
    // The ACK or NAK that is to be sent.
    std::optional<u8> syndrome_due;
    // After a NAK, later packets are dropped in silence until the expected one comes.
    bool nak_sent = false;

    // A ring, whose size is a power of two, and counts of its entries: oldest <= unanswered <= resource_count.
    u32 oldest = 0;
    u32 unanswered = 0;
    u32 resource_count = 0;
    std::vector<Resource> resources;
};

}  // namespace pvroce::roce::responder
