// The queues that QPs can share, and so the groups that one core owns.
#pragma once

#include <unordered_set>

#include "emu/abi/pvrdma/verbs.hpp"
#include "emu/mem/ring_memory.hpp"
#include "emu/queue/cq.hpp"
#include "emu/queue/work_queue.hpp"
#include "emu/rm/backend_data.hpp"
#include "emu/rm/budget.hpp"
#include "emu/rm/cores.hpp"

namespace pvroce::rm {

class Context;
class Qp;
struct Pd;
struct SharedQueue;

// QPs that share a CQ or an SRQ, directly or not.
struct AffinityGroup {
    AffinityGroup(Cores& cores, u32 owner) : core{owner}, count{cores.groups[owner]} { ++count; }
    AffinityGroup(const AffinityGroup&) = delete;
    AffinityGroup& operator=(const AffinityGroup&) = delete;
    ~AffinityGroup() { --count; }

    const u32 core;
    std::atomic<u32>& count;
    // Until one of its QPs has a peer, it may still move to that peer's core.
    bool has_peers = false;
    std::unordered_set<Qp*> qps;
    std::unordered_set<SharedQueue*> queues;
};

struct SharedQueue {
    u32 users = 0;
    mem::RingMemory memory;
    std::shared_ptr<AffinityGroup> group;
    Budget::Charge charge;
};

struct Cq : SharedQueue, queue::Cq {
    // What a RingScan keeps for a CQ whose doorbell is mapped.
    struct Moderation {
        // When to look whether the entries before `awaited` have been read.
        Time due = never;
        Duration interval{0};
        u32 awaited = 0;
        // The entries before this have been read, or notified.
        u32 notified = 0;
        u32 head_when_notified = 0;
    };
    std::optional<Moderation> moderation;
    std::unique_ptr<BackendData> priv;
};

struct Srq : SharedQueue {
    u32 handle = 0;
    queue::WorkQueue queue;
    Pd* pd = nullptr;
    // The level below which the next receive raises an event; 0 when unarmed.
    std::atomic<u32> limit{0};
    std::unique_ptr<BackendData> priv;
};

}  // namespace pvroce::rm
