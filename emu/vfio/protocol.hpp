// The messages of vfio-user.
#pragma once

#include <linux/vfio.h>

#include <vector>

#include "emu/base/bytes.hpp"
#include "emu/base/fd.hpp"

namespace pvroce::vfio {

enum class Command : u16 {
    version = 1,
    dma_map,
    dma_unmap,
    device_info,
    region_info,
    region_io_fds,
    irq_info,
    set_irqs,
    region_read,
    region_write,
    device_reset = 13,
};

struct Header {
    static constexpr u32 type_mask = 0xf;
    static constexpr u32 reply = 1;
    static constexpr u32 no_reply = 1U << 4;
    static constexpr u32 failed = 1U << 5;

    u16 id;
    Command command;
    u32 size;
    u32 flags;
    u32 error;
};
static_assert(sizeof(Header) == 16);

struct Version {
    u16 major;
    u16 minor;
};
static_assert(sizeof(Version) == 4);

struct DmaMap {
    static constexpr u32 read_write = 0b11;
    static constexpr u32 by_mmap = 1U << 2;
    static constexpr u32 by_file_io = 1U << 3;

    u32 argsz;
    u32 flags;
    u64 offset;
    u64 address;
    u64 size;
};
static_assert(sizeof(DmaMap) == 32);

struct DmaUnmap {
    u32 argsz;
    u32 flags;
    u64 address;
    u64 size;
};
static_assert(sizeof(DmaUnmap) == 24);

struct DeviceInfo {
    u32 argsz;
    u32 flags;
    u32 regions;
    u32 irqs;
};
static_assert(sizeof(DeviceInfo) == 16);

struct SetIrqs {
    u32 argsz;
    u32 flags;
    u32 index;
    u32 start;
    u32 count;
};
static_assert(sizeof(SetIrqs) == 20);

struct RegionAccess {
    u64 offset;
    u32 region;
    u32 count;
};
static_assert(sizeof(RegionAccess) == 16 && sizeof(vfio_region_info) == 32 && sizeof(vfio_irq_info) == 16);

// No region needs more in one access.
inline constexpr u32 largest_transfer = 4096;
inline constexpr u32 largest_message = sizeof(Header) + sizeof(RegionAccess) + largest_transfer;

struct Message {
    Header header{};
    std::vector<u8> payload;
    std::vector<Fd> fds;
};

// The capability that lists the parts of a region that the client may map.
struct SparseMap {
    vfio_info_cap_header header;
    u32 areas;
    u32 reserved;
    vfio_region_sparse_mmap_area area;
};
static_assert(sizeof(SparseMap) == 32);

using Payload = std::vector<u8>;

}  // namespace pvroce::vfio
