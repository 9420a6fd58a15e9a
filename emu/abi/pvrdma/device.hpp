// The PVRDMA device as a guest's driver first meets it: registers and the shared region.
#pragma once

#include <cstddef>

#include "emu/base/bytes.hpp"

namespace pvroce::abi {

inline constexpr u16 pci_vendor = 0x15ad;
inline constexpr u16 pci_device = 0x0820;
// From this version on, QP handles differ from QP numbers.
inline constexpr u32 device_version = 20;

enum class Register : u32 {
    version = 0x00,
    shared_region_low = 0x04,
    shared_region_high = 0x08,
    control = 0x0c,
    request = 0x10,
    error = 0x14,
    interrupt_cause = 0x18,
    interrupt_mask = 0x1c,
    mac_low = 0x20,
    mac_high = 0x24,
};

enum class Control : u32 { activate, unquiesce, reset };
enum class Vector : u32 { response, async, completion };
inline constexpr u32 vector_count = 3;

struct Capabilities {
    u64 firmware_version;
    u64 node_guid;
    u64 system_image_guid;
    u64 max_mr_size;
    u64 page_sizes;
    u64 atomic_argument_sizes;
    std::array<u32, 4> extended_verbs;
    u32 vendor_id;
    u32 vendor_part_id;
    u32 hardware_version;
    u32 max_qp;
    u32 max_qp_wr;
    u32 flags;
    u32 max_sge;
    u32 max_sge_rd;
    u32 max_cq;
    u32 max_cqe;
    u32 max_mr;
    u32 max_pd;
    u32 max_qp_rd_atom;
    u32 max_ee_rd_atom;
    u32 max_res_rd_atom;
    u32 max_qp_init_rd_atom;
    u32 max_ee_init_rd_atom;
    u32 max_ee;
    u32 max_rdd;
    u32 max_mw;
    u32 max_raw_ipv6_qp;
    u32 max_raw_ethernet_qp;
    u32 max_mcast_grp;
    u32 max_mcast_qp_attach;
    u32 max_total_mcast_qp_attach;
    u32 max_ah;
    u32 max_fmr;
    u32 max_map_per_fmr;
    u32 max_srq;
    u32 max_srq_wr;
    u32 max_srq_sge;
    u32 max_uar;
    u32 gid_table_length;
    u16 max_pkeys;
    u8 local_ack_delay;
    u8 port_count;
    u8 mode;
    u8 atomic_operations;
    u8 memory_extensions;
    u8 gid_types;
    u32 max_fast_registration_pages;
};
static_assert(sizeof(Capabilities) == 208 && offsetof(Capabilities, vendor_id) == 64 &&
              offsetof(Capabilities, max_pkeys) == 196);

struct RingPages {
    u32 count;
    u32 reserved;
    GuestAddress directory;
};
static_assert(sizeof(RingPages) == 16);

struct SharedRegion {
    u32 driver_version;
    u32 reserved;
    u64 guest_os;
    GuestAddress command_slot;
    GuestAddress response_slot;
    RingPages async_ring;
    RingPages notification_ring;
    u64 kernel_doorbell_frame;
    Capabilities capabilities;
};
static_assert(sizeof(SharedRegion) == 280 && offsetof(SharedRegion, capabilities) == 72);

struct AsyncEntry {
    u32 event;
    u32 handle;
};
static_assert(sizeof(AsyncEntry) == 8);

}  // namespace pvroce::abi
