// The memory that the library path shares. On that path two host programs carry out each other's requests in their own
// threads, and the daemon only decides whether they may. docs/direct-path.md explains the protocol.
//
// A *pair* is two connected QPs. It has two *flows*, each with the requests of one QP, the sender, to the other, the
// receiver.
#pragma once

#include <sys/uio.h>

#include "emu/abi/pvrdma/work.hpp"
#include "emu/abi/ring.hpp"

namespace pvroce::abi::direct {

// For each context.
inline constexpr u32 most_pairs = 256;

// Where an MR lies in its program.
struct Memory {
    u64 address;
    // The library's own note of when the MR was known to be mapped.
    u64 registered_at;
    // The largest part that is in a sealed memfd, if any is, and the program's descriptor for that file.
    u64 shared_address;
    u64 shared_length;
    u64 file_offset;
    u64 inode;
    std::int32_t file;
};

struct Mr {
    u32 pd;
    u32 access;
    u64 start;
    u64 length;
    Memory memory;
};

// What a context lets the library path reach. Only the daemon can write it. The context and its peers read it.
struct ExportTable {
    static constexpr u32 key_count = 8192;
    // A key is in one of this many neighbouring entries, or it is not exported, and its requests are the daemon's.
    static constexpr u32 probes = 4;

    struct KeyEntry {
        // The key, below a number that no other entry has had. It is 0 while the entry is empty.
        std::atomic<u64> stamp;
        Mr mr;
    };

    static constexpr u32 index_of(Key key, u32 probe) { return (key_slot(key) + probe) % key_count; }
    static constexpr u64 gate_for(u32 pair_id, u32 qp_access) { return u64{pair_id} << 32 | qp_access; }

    // Gives the entry's stamp and its MR, if that allows the access. Otherwise it gives 0.
    u64 find(u32 pd, const Sge& range, u32 access, Mr& mr) const {
        for (u32 probe = 0; probe < probes; ++probe) {
            const KeyEntry& entry = keys[index_of(Key{range.lkey}, probe)];
            const u64 stamp = entry.stamp.load(std::memory_order_acquire);
            if (static_cast<u32>(stamp) != range.lkey) continue;
            mr = entry.mr;
            std::atomic_thread_fence(std::memory_order_acquire);
            const bool allows = entry.stamp.load(std::memory_order_relaxed) == stamp && mr.pd == pd &&
                                (mr.access & access) == access &&
                                contains(mr.start, mr.length, range.addr, range.length);
            return allows ? stamp : 0;
        }
        return 0;
    }

    // One for each flow that ends at this context. While the flow is open, its gate is what gate_for() gives.
    std::array<std::atomic<u64>, most_pairs> gates;
    // Not 0 while peers may do atomics on this context's shared pages.
    SharedWord allows_atomics;
    std::array<KeyEntry, key_count> keys;
};

// The SGEs that one copy can name in the peer's memory.
inline constexpr u32 most_remote_sges = 6;

// Lets the daemon cancel a copy that has passed its checks and has not begun, however long its thread is stopped.
struct alignas(cache_line) Guard {
    // Set in the thread's id if its copy is an atomic.
    static constexpr u32 is_atomic = 1U << 31;

    // While a thread is between its checks and the end of its copy: its id, below a count of the copies. Otherwise 0.
    std::atomic<u64> copier;
    // These two are the first iovec of the list that the kernel reads. They name a byte of the peer's GuardPage. The
    // kernel stops at the first bad address, so the daemon cancels a copy by clearing this one.
    std::atomic<u64> address;
    u64 length;
    std::array<iovec, most_remote_sges> ranges;
};

// A SEND or a WRITE that the receiver's poll is to place.
struct alignas(cache_line) Message {
    static constexpr u32 most_inline = most_remote_sges * sizeof(Sge);
    // In `payload`, at `offset` in the flow's buffer, or still in the sender's memory, at the SGEs in `payload`.
    enum class Bytes : u8 { here, buffered, with_sender };

    // One more than the count of the messages before it. It is stored last.
    std::atomic<u32> number;
    struct Header {
        u8 opcode;
        Bytes bytes;
        u8 sges;
        bool solicited;
        u32 length;
        u32 immediate;
        u32 offset;
        u32 rkey;
    } header;
    u64 remote_address;
    std::array<u8, most_inline> payload;
};
static_assert(sizeof(Message) == 2 * cache_line);

// What the requests of a flow would have added up to as frames. Bytes leave out the headers that every frame has.
enum Total : u8 { psns, messages, requests, request_bytes, responses, response_bytes, completions, receives, totals };

// Both programs can write all of this, so the daemon trusts none of it.
struct Flow {
    static constexpr u32 slots = 256;
    static constexpr u32 buffer_bytes = 256 << 10;
    static constexpr u64 is_placing = 1;

    // The cq_arm bits of the messages that the sender has to leave to the daemon. It is 0 while the receiver polls.
    alignas(cache_line) SharedWord needs_daemon;
    // Set once the kernel has refused the receiver a copy from the sender's memory.
    SharedWord cannot_pull;
    // Twice the number of the next message to place, plus `is_placing` while the receiver has claimed it.
    alignas(cache_line) std::atomic<u64> claim;
    // The count of messages that are placed. It has a cache line of its own, because the sender polls it.
    alignas(cache_line) SharedWord placed;
    alignas(cache_line) std::array<std::atomic<u64>, Total::totals> totals;
    // For the sender's copies to and from the receiver's memory, and for the receiver's from the sender's.
    Guard push_guard;
    Guard pull_guard;
    std::array<Message, slots> ring;
    std::array<u8, buffer_bytes> buffer;

    [[nodiscard]] bool has_message(u32 count) const {
        return ring[count % slots].number.load(std::memory_order_acquire) == count + 1;
    }
};

// Flow N starts at the pair's side N.
using PairMemory = std::array<Flow, 2>;

// Says who may execute a QP's send queue, and how far that has got. It lies in the QP's first page, which no peer maps.
struct SendState {
    static constexpr u32 offset = 320;

    // The bits of `owner`. With neither of the first two, the queue is there for either to take.
    static constexpr u32 library = 1U << 0;
    static constexpr u32 daemon = 1U << 1;
    // The daemon is to have it next. Whoever leaves it so rings the doorbell.
    static constexpr u32 for_daemon = 1U << 2;
    // The library asks the daemon to give it up, though it is not empty.
    static constexpr u32 for_library = 1U << 3;
    // The daemon has no timer running, so the library may leave no request unfinished.
    static constexpr u32 unwatched = 1U << 4;

    SharedWord owner;
    // Counts of the queue's requests. Those before `head` are retired, those before `done` have been carried out, and
    // those from there to `started` are the last of the `pushed` messages that have been put in the flow's ring.
    SharedWord head;
    SharedWord done;
    SharedWord started;
    SharedWord pushed;
};

// The daemon's answer to a QP that asks for its pair.
struct Grant {
    // The address of the peer's GuardPage, and its token.
    u64 guard;
    u64 token;
    // 0 if this program is not to copy to or from the peer's memory.
    std::int32_t pid;
    u32 pair_id;
    u32 side;
    // Indices into the two contexts' gates.
    u32 own_gate;
    u32 peer_gate;
    u32 peer_pd;
    u32 mtu;
};

}  // namespace pvroce::abi::direct
