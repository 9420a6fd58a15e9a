// The messages between the preloaded library and the daemon. Each has the form of a PVRDMA Request or Response, and may
// have a tail of further bytes. A failed command's tail says why. Any change here needs a new version in version.hpp.
#pragma once

#include <linux/futex.h>
#include <pthread.h>

#include "emu/abi/host/direct.hpp"
#include "emu/abi/host/doorbell.hpp"
#include "emu/abi/host/nodes.hpp"
#include "emu/abi/host/runs.hpp"
#include "emu/abi/host/version.hpp"
#include "emu/abi/pvrdma/commands.hpp"
#include "emu/abi/pvrdma/device.hpp"

namespace pvroce::abi::host {

// The first device. Only a node has more.
inline constexpr std::string_view device_name = "pvroce0";
inline constexpr std::size_t longest_tail = 8192;
inline constexpr u64 largest_mr = u64{1} << 47;
inline constexpr u32 most_channels = 1024;
inline constexpr u32 most_shared_parts = 16;

enum class Extension : u32 {
    describe = 0x100,
    query_gids,
    resolve,
    open_context,
    create_channel,
    destroy_channel,
    version1_create_cq,
    version1_resize_cq,
    version1_resize_srq,
    register_mr,
    create_window,
    destroy_window,
    attach,
    detach,
    open_cm,
    cm_command,
    cm_event,
    cm_migrate,
    explain,
    add_segment,
    remove_segment,
    create_cq,
    resize_cq,
    create_srq,
    resize_srq,
    create_qp,
    open_pair,
    ask_netlink,
    refresh_counters,
};

constexpr Command code(Extension extension) { return Command{raw(extension)}; }

// Shared read-only with every context.
struct StatusPage {
    // The daemon holds this robust mutex, so the kernel marks it if the daemon dies. No system call is needed to see
    // that.
    pthread_mutex_t alive;

    [[nodiscard]] bool daemon_is_leaving() const {
        return (__atomic_load_n(&alive.__data.__lock, __ATOMIC_RELAXED) & FUTEX_TID_MASK) == 0;
    }
};

// The error of every command from a network namespace that the daemon does not serve.
inline constexpr int other_namespace = EXDEV;

struct Describe {
    static constexpr Command command = code(Extension::describe);
    struct Reply {
        // Those past the last device are 0.
        std::array<u64, nodes::most_devices> guids;
        // Not 0 if the devices have the addresses of another network namespace than the caller's.
        u32 is_elsewhere;
        u32 reserved;
    };
};

// The tail holds a GidRecord for each index.
struct QueryGids {
    static constexpr Command command = code(Extension::query_gids);
    using Reply = EmptyReply;
};

struct GidRecord {
    Gid gid;
    u32 interface;
};
static_assert(sizeof(GidRecord) == 20 && sizeof(GidRecord) * limits::gids <= longest_tail);

// Finds the MAC that reaches an address.
struct Resolve {
    static constexpr Command command = code(Extension::resolve);
    using Reply = Mac;
    Gid dest;
    u32 source_index;
};
static_assert(sizeof(Resolve) == 20);

// Comes with the client's /proc/self/mem, if it has one. The reply's tail is the Capabilities, and its descriptors
// are the first segment of queue memory, the status page, the async event pipe, and an eventfd for each core.
struct OpenContext {
    static constexpr Command command = code(Extension::open_context);
    static constexpr std::size_t fixed_fds = 3;
    using Reply = EmptyReply;
    // The address of the context's GuardPage, and its token.
    u64 guard;
    u64 token;
    Runs runs;
    // The rest is 0 before version 3. This is the program's pid as it sees it, or 0 if it is to have no library path.
    std::int32_t pid;
    // Not 0 if all of its traffic is to be frames.
    u32 needs_frames;
    // The index of the device. It is 0 before version 4.
    u32 device;
    u32 reserved;
};
static_assert(sizeof(OpenContext) == 48);

// A context's queues lie in segments, each a memfd that both ends map. A segment holds many queues, so that a queue
// costs neither a descriptor nor a mapping.
inline constexpr u32 most_segments = 512;
inline constexpr u64 most_queue_bytes = u64{16} << 30;
// A segment's size is a multiple of this, which is a multiple of the kernel's page size on every 64-bit machine.
inline constexpr u64 segment_unit = u64{64} << 10;
constexpr u64 whole_segment_units(u64 bytes) { return divide_up(bytes, segment_unit) * segment_unit; }

// Segment 0 comes with the context. It starts with each core's Doorbells. Each QP's status word follows, so that the
// daemon touches no page of a QP that lies idle. The rest is room for the first queues.
constexpr u64 status_offset(u32 qp_handle) { return limits::cores * sizeof(Doorbells) + u64{qp_handle} * cache_line; }
inline constexpr u64 queues_offset = divide_up(status_offset(limits::qps), page_size) * page_size;
inline constexpr u64 first_segment_bytes = whole_segment_units(queues_offset) + (u64{1} << 20);

// The reply's descriptor is the segment. It has `wanted_bytes`, or as many as the daemon's limits allow.
struct AddSegment {
    static constexpr Command command = code(Extension::add_segment);
    struct Reply {
        u64 bytes;
        u32 segment;
        u32 reserved;
    };
    u64 least_bytes;
    u64 wanted_bytes;
};
static_assert(sizeof(AddSegment) == 16 && sizeof(AddSegment::Reply) == 16);

// Refused while a queue lies in the segment.
using RemoveSegment = HandleCommand<code(Extension::remove_segment), NoReply>;

// Where a queue lies, in pages of 4,096 bytes. The first holds the ring indices, and the slots follow.
struct QueuePlace {
    u32 segment;
    u32 first_page;
    u32 pages;
};

// The reply's descriptor is a pipe of CQ handles, of 8 bytes each.
struct CreateChannel {
    static constexpr Command command = code(Extension::create_channel);
    using Reply = HandleReply;
};

using DestroyChannel = HandleCommand<code(Extension::destroy_channel), NoReply>;

struct CqRing {
    QueuePlace place;
    u32 depth;
};

struct CreateCq {
    static constexpr Command command = code(Extension::create_cq);
    using Reply = abi::CreateCq::Reply;
    CqRing ring;
    // The completion channel, or 0.
    u32 channel;
    // Not 0 if each entry is to have a timestamp. It is 0 before version 3.
    u32 has_timestamps;
};
static_assert(sizeof(CreateCq) == 24);

// Moves the unpolled entries to the start of a new ring.
struct ResizeCq {
    static constexpr Command command = code(Extension::resize_cq);
    using Reply = NoReply;
    CqRing ring;
    u32 handle;
    // What the program asked for, which may be less than the ring's depth.
    u32 entries;
};
static_assert(sizeof(ResizeCq) == 24);

struct SrqRing {
    QueuePlace place;
    u32 depth;
    u32 max_sges;
};

struct CreateSrq {
    static constexpr Command command = code(Extension::create_srq);
    using Reply = HandleReply;
    SrqRing ring;
    u32 pd;
};
static_assert(sizeof(CreateSrq) == 24);

// Moves the unused receives to the start of a new ring, whose slots are of the same size.
struct ResizeSrq {
    static constexpr Command command = code(Extension::resize_srq);
    using Reply = NoReply;
    SrqRing ring;
    u32 handle;
};
static_assert(sizeof(ResizeSrq) == 24);

// The receive queue's slots start on the page after the send queue's.
struct CreateQp {
    static constexpr Command command = code(Extension::create_qp);
    using Reply = abi::CreateQp::Reply;
    QueuePlace place;
    u32 pd;
    u32 send_cq;
    u32 recv_cq;
    // 0 if it has a receive queue of its own.
    u32 srq;
    QpCapacity capacity;
    QpType type;
    u8 signal_all;
};
static_assert(sizeof(CreateQp) == 52);

// Asks for the library path for a connected QP. The reply's descriptors are the pair's memory, this context's export
// table and the peer's.
struct OpenPair {
    static constexpr Command command = code(Extension::open_pair);
    static constexpr std::size_t fds = 3;
    using Reply = direct::Grant;
    u32 qp;
};

// The tail lists the parts, in order, that lie in the sealed memfd that comes along.
struct RegisterMr {
    static constexpr Command command = code(Extension::register_mr);
    using Reply = CreateMr::Reply;
    u64 address;
    u64 length;
    u64 iova;
    u32 pd;
    u32 access;
    // An MR whose handle and keys the new one takes over, or 0.
    u32 replaces;
    // Not 0 if the client may replace mappings under its MRs until it next sends this command.
    u32 is_remapping;
    // These two are for direct::Memory.
    u64 registered_at;
    std::int32_t file;
    u32 reserved;
};
static_assert(sizeof(RegisterMr) == 56);

struct SharedPart {
    u64 address;
    u64 length;
    u64 file_offset;
};
static_assert(sizeof(SharedPart) == 24);

struct CreateWindow {
    static constexpr Command command = code(Extension::create_window);
    using Reply = CreateMr::Reply;
    u32 pd;
    u32 type;
};
static_assert(sizeof(CreateWindow) == 8);

using DestroyWindow = HandleCommand<code(Extension::destroy_window), NoReply>;

template <Extension Code>
struct Membership {
    static constexpr Command command = code(Code);
    using Reply = NoReply;
    u32 qp;
    Gid group;
};
using Attach = Membership<Extension::attach>;
using Detach = Membership<Extension::detach>;
static_assert(sizeof(Attach) == 20);

// Makes the connection an rdma_cm event channel. The reply's descriptor is a pipe of event numbers, of 8 bytes each.
struct OpenCm {
    static constexpr Command command = code(Extension::open_cm);
    using Reply = HandleReply;
    Runs runs;
};

// `operation` and both tails are those of <rdma/rdma_user_cm.h>. An option's value stands in place of its pointer.
struct CmCommand {
    static constexpr Command command = code(Extension::cm_command);
    using Reply = EmptyReply;
    u32 operation;

    // In the `reserved` field of DESTROY_ID and LEAVE_MCAST. The command then fails with EBUSY if a thread of the
    // program is between reading the channel and FetchCmEvent. With its event withdrawn, it would block although poll()
    // had woken it.
    static constexpr u32 spares_a_fetch = 1;
};

// Fails with EAGAIN if the event has been withdrawn.
struct FetchCmEvent {
    static constexpr Command command = code(Extension::cm_event);
    using Reply = EmptyReply;
    u64 number;
};

// Moves an id here from another channel of the same process. The reply is the count of events reported.
struct CmMigrate {
    static constexpr Command command = code(Extension::cm_migrate);
    using Reply = u32;
    u32 id;
    u32 old_channel;
};
static_assert(sizeof(CmMigrate) == 8);

// The tail is a request of <rdma/rdma_netlink.h>. The reply's descriptor is a file of the messages that answer it for
// our devices. The reply is 0 if the kernel has to answer too.
struct AskNetlink {
    static constexpr Command command = code(Extension::ask_netlink);
    using Reply = u32;
    // Not 0 if the kernel has RDMA modules.
    u32 has_kernel;
};

// Brings the files of the devices' counters up to date.
struct RefreshCounters {
    static constexpr Command command = code(Extension::refresh_counters);
    using Reply = NoReply;
};

// The tail says why the library has refused a verb. The library does not wait for the reply.
struct Explain {
    static constexpr Command command = code(Extension::explain);
    static constexpr std::size_t longest = 256;
    using Reply = NoReply;
};

}  // namespace pvroce::abi::host
