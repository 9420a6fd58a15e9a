// Verbs enumerations and attributes, as PVRDMA lays them out.
#pragma once

#include <cstddef>
#include <utility>

#include "emu/base/address.hpp"

namespace pvroce::abi {

enum class QpType : u8 { gsi = 1, rc = 2, uc = 3, ud = 4 };
enum class QpState : u32 { reset, init, rtr, rts, sqd, sqe, error };

enum class Event : u32 {
    cq_error,
    qp_fatal,
    qp_request_error,
    qp_access_error,
    communication_established,
    sq_drained,
    device_fatal = 8,
    port_active,
    port_error,
    srq_error = 14,
    srq_limit_reached,
    last_wqe_reached,
    gid_change = 18,
};

constexpr Event port_event(bool up) { return up ? Event::port_active : Event::port_error; }

// What an event's handle names.
enum class Subject { cq, qp, srq, port, device };

constexpr Subject subject_of(Event event) {
    switch (event) {
    case Event::cq_error: return Subject::cq;
    case Event::srq_error:
    case Event::srq_limit_reached: return Subject::srq;
    case Event::port_active:
    case Event::port_error:
    case Event::gid_change: return Subject::port;
    case Event::device_fatal: return Subject::device;
    default: return Subject::qp;
    }
}

namespace access {
inline constexpr u32 local_write = 1U << 0;
inline constexpr u32 remote_write = 1U << 1;
inline constexpr u32 remote_read = 1U << 2;
inline constexpr u32 remote_atomic = 1U << 3;
inline constexpr u32 bind_window = 1U << 4;
inline constexpr u32 zero_based = 1U << 5;
inline constexpr u32 on_demand = 1U << 6;
// Host only: an MR allows a FLUSH to global visibility, or to persistence.
inline constexpr u32 flush_global = 1U << 8;
inline constexpr u32 flush_persistent = 1U << 9;
inline constexpr u32 remote = remote_write | remote_read | remote_atomic;
}  // namespace access

namespace qp_mask {
inline constexpr u32 state = 1U << 0;
inline constexpr u32 current_state = 1U << 1;
inline constexpr u32 notify_drained = 1U << 2;
inline constexpr u32 access = 1U << 3;
inline constexpr u32 pkey_index = 1U << 4;
inline constexpr u32 port = 1U << 5;
inline constexpr u32 qkey = 1U << 6;
inline constexpr u32 address = 1U << 7;
inline constexpr u32 path_mtu = 1U << 8;
inline constexpr u32 timeout = 1U << 9;
inline constexpr u32 retry_count = 1U << 10;
inline constexpr u32 rnr_retry = 1U << 11;
inline constexpr u32 rq_psn = 1U << 12;
inline constexpr u32 max_rd_atomic = 1U << 13;
inline constexpr u32 alternate_path = 1U << 14;
inline constexpr u32 min_rnr_timer = 1U << 15;
inline constexpr u32 sq_psn = 1U << 16;
inline constexpr u32 max_dest_rd_atomic = 1U << 17;
inline constexpr u32 migration_state = 1U << 18;
inline constexpr u32 capacity = 1U << 19;
inline constexpr u32 dest_qpn = 1U << 20;
}  // namespace qp_mask

// Each state after RESET, with the attributes that it needs. Not for UC.
constexpr std::array<std::pair<QpState, u32>, 3> steps_to_rts(QpType type) {
    namespace bit = qp_mask;
    constexpr u32 peer =
        bit::address | bit::path_mtu | bit::dest_qpn | bit::rq_psn | bit::max_dest_rd_atomic | bit::min_rnr_timer;
    constexpr u32 retries = bit::timeout | bit::retry_count | bit::rnr_retry | bit::max_rd_atomic;
    const bool is_rc = type == QpType::rc;
    const u32 port = type != QpType::gsi ? bit::port : 0;
    return {{{QpState::init, bit::state | bit::pkey_index | port | (is_rc ? bit::access : bit::qkey)},
             {QpState::rtr, bit::state | (is_rc ? peer : 0)},
             {QpState::rts, bit::state | bit::sq_psn | (is_rc ? retries : 0)}}};
}

namespace srq_mask {
inline constexpr u32 max_wr = 1U << 0;
inline constexpr u32 limit = 1U << 1;
}  // namespace srq_mask

// Path MTUs travel as 1 (256 bytes) to 5 (4096 bytes).
constexpr u32 mtu_bytes(u32 code) { return 128U << code; }
constexpr u32 mtu_code(u32 bytes) { return static_cast<u32>(std::countr_zero(bytes)) - 7; }

inline constexpr u8 has_global_route = 1;
inline constexpr u16 default_pkey = 0xffff;
inline constexpr u32 gsi_qkey = 0x80010000;

struct AddressAttributes {
    Gid dgid;
    u32 flow_label;
    u8 sgid_index;
    u8 hop_limit;
    u8 traffic_class;
    u8 reserved;
    u16 dlid;
    u16 vlan_id;
    u8 service_level;
    u8 source_path_bits;
    u8 static_rate;
    u8 flags;
    u8 port;
    Mac dmac;
    u8 reserved2;
};
static_assert(sizeof(AddressAttributes) == 40 && offsetof(AddressAttributes, dmac) == 33);

struct QpCapacity {
    u32 max_send_wr;
    u32 max_recv_wr;
    u32 max_send_sge;
    u32 max_recv_sge;
    u32 max_inline_data;
};
static_assert(sizeof(QpCapacity) == 20);

struct alignas(8) QpAttributes {
    QpState state;
    QpState current_state;
    u32 path_mtu;
    u32 migration_state;
    u32 qkey;
    u32 rq_psn;
    u32 sq_psn;
    u32 dest_qpn;
    u32 access;
    u16 pkey_index;
    u16 alternate_pkey_index;
    u8 notify_drained;
    u8 sq_draining;
    u8 max_rd_atomic;
    u8 max_dest_rd_atomic;
    u8 min_rnr_timer;
    u8 port;
    u8 timeout;
    u8 retry_count;
    u8 rnr_retry;
    u8 alternate_port;
    u8 alternate_timeout;
    std::array<u8, 5> reserved;
    QpCapacity capacity;
    u32 reserved2;
    AddressAttributes address;
    AddressAttributes alternate_address;
};
static_assert(sizeof(QpAttributes) == 160 && offsetof(QpAttributes, capacity) == 56 &&
              offsetof(QpAttributes, address) == 80);

struct SrqAttributes {
    u32 max_wr;
    u32 max_sge;
    u32 limit;
    u32 reserved;
};
static_assert(sizeof(SrqAttributes) == 16);

struct PortAttributes {
    u32 state;
    u32 max_mtu;
    u32 active_mtu;
    u32 gid_table_length;
    u32 capabilities;
    u32 max_message_size;
    u32 bad_pkeys;
    u32 bad_qkeys;
    u16 pkey_table_length;
    u16 lid;
    u16 sm_lid;
    u8 lmc;
    u8 virtual_lanes;
    u8 sm_service_level;
    u8 subnet_timeout;
    u8 init_type_reply;
    u8 active_width;
    u8 active_speed;
    u8 physical_state;
    u16 reserved;
};
static_assert(sizeof(PortAttributes) == 48 && offsetof(PortAttributes, active_width) == 43);

}  // namespace pvroce::abi
