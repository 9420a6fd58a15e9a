// What every device advertises and enforces.
#pragma once

#include "emu/base/types.hpp"

namespace pvroce::abi::limits {

// Drivers index tables of these sizes by handle. Handle 0 is unused, and a guest's kernel takes one of each for QP 1.
inline constexpr u32 qps = 32'768 + 2;
inline constexpr u32 cqs = 32'768 + 2;
inline constexpr u32 pds = 32'768 + 2;
inline constexpr u32 mrs = 262'144 + 2;
inline constexpr u32 srqs = 8'192;
inline constexpr u32 windows = 65'536;
// One doorbell page each, of which the first is the guest kernel's. The driver needs a power of two.
inline constexpr u32 contexts = 1'024;
inline constexpr u32 address_handles = 1U << 20;
inline constexpr u32 gids = 255;
inline constexpr u32 multicast_groups = 1'024;
inline constexpr u32 qps_per_multicast_group = 64;

inline constexpr u32 sges = 16;
inline constexpr u32 queue_depth = 16'384;
inline constexpr u32 cq_depth = 1U << 20;
inline constexpr u32 outstanding_reads = 128;
inline constexpr u32 inline_bytes = 944;
inline constexpr u32 message_bytes = 1U << 30;
// The most that a two-level page directory can list.
inline constexpr u32 directory_pages = 512 * 512;
inline constexpr u64 guest_mr_bytes = directory_pages * page_size;
inline constexpr u32 fast_registration_pages = 128;

// Unread events that the daemon keeps: enough for one or two from every QP and CQ at once.
inline constexpr u32 event_backlog = 4 * qps;

// Daemon memory for one client's objects and page lists.
inline constexpr u64 client_memory = u64{1} << 30;
inline constexpr u32 cores = 32;

}  // namespace pvroce::abi::limits
