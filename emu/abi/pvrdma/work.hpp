// Work queue and completion queue entries. The structures are the kernel's; this adds types and the host extensions.
#pragma once

#include <rdma/vmw_pvrdma-abi.h>

#include <algorithm>

#include "emu/abi/pvrdma/verbs.hpp"

namespace pvroce::abi {

using SendWqe = pvrdma_sq_wqe_hdr;
using RecvWqe = pvrdma_rq_wqe_hdr;
using Sge = pvrdma_sge;
using Cqe = pvrdma_cqe;
using AddressVector = pvrdma_av;
static_assert(sizeof(SendWqe) == 80 && sizeof(RecvWqe) == 16 && sizeof(Sge) == 16 && sizeof(Cqe) == 64);

using WcStatus = pvrdma_wc_status;

namespace send_flag {
inline constexpr u32 fence = 1U << 0;
inline constexpr u32 signaled = 1U << 1;
inline constexpr u32 solicited = 1U << 2;
// Host only: `total_len` bytes of data stand in place of the SGEs.
inline constexpr u32 inline_data = 1U << 3;
}  // namespace send_flag

// Host only: stands in the `wr` union of a PVRDMA_WR_BIND_MW request.
struct WindowBinding {
    u64 address;
    u64 length;
    Key window;
    Key new_key;
    Key mr;
    u32 access;
    // The window type that the verb is meant for.
    u32 type;
};
static_assert(sizeof(WindowBinding) <= sizeof(SendWqe::wr));

// Host only: the WQE and CQE opcodes of FLUSH and ATOMIC WRITE, which PVRDMA lacks.
inline constexpr u8 wr_flush = PVRDMA_WR_ERROR + 1;
inline constexpr u8 wr_atomic_write = PVRDMA_WR_ERROR + 2;
inline constexpr u8 wc_flush = PVRDMA_WC_MASKED_FETCH_ADD + 1;
inline constexpr u8 wc_atomic_write = PVRDMA_WC_MASKED_FETCH_ADD + 2;

// The numbers of ibv_placement_type and ibv_selectivity_level, which rdma-core 44's headers lack.
namespace flush {
inline constexpr u8 global = 1;
inline constexpr u8 persistent = 2;
inline constexpr u8 whole_mr = 1;
}  // namespace flush

// Host only: stands in the `wr` union of a FLUSH or an ATOMIC WRITE. It starts as `wr.rdma` does.
struct RemoteOperands {
    u64 address;
    Key rkey;
    // These three are a FLUSH's. The last two are as ibv_placement_type and ibv_selectivity_level.
    u32 length;
    u8 placement;
    u8 selectivity;
    // The bytes that an ATOMIC WRITE stores.
    std::array<u8, 8> data;
};
static_assert(sizeof(RemoteOperands) <= sizeof(SendWqe::wr));

inline constexpr u32 grh_size = 40;

// Where a key stands in its device's table: the bits above its tag byte, and below its generation.
inline constexpr u32 key_slot_bits = 19;
constexpr u32 key_slot(Key key) { return raw(key) >> 8 & ((1U << key_slot_bits) - 1); }

inline AddressAttributes attributes_of(const AddressVector& vector) {
    AddressAttributes address{};
    address.dgid = load<Gid>(vector.dgid);
    address.dmac = load<Mac>(vector.dmac);
    address.flow_label = vector.sl_tclass_flowlabel & 0xfffff;
    address.traffic_class = static_cast<u8>(vector.sl_tclass_flowlabel >> 20);
    address.service_level = static_cast<u8>(vector.sl_tclass_flowlabel >> 28);
    address.hop_limit = vector.hop_limit;
    return address;
}

constexpr u32 send_stride(u32 sges, u32 inline_bytes) {
    return std::bit_ceil(u32{sizeof(SendWqe)} + std::max(sges * u32{sizeof(Sge)}, inline_bytes));
}

constexpr u32 recv_stride(u32 sges) { return std::bit_ceil(u32{sizeof(RecvWqe)} + sges * u32{sizeof(Sge)}); }

constexpr u32 ring_pages(u32 depth, u32 stride) { return static_cast<u32>(divide_up(u64{depth} * stride, page_size)); }

}  // namespace pvroce::abi
