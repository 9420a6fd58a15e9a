// Base transport opcodes, and the headers that follow each.
#pragma once

#include <array>

#include "emu/base/types.hpp"

namespace pvroce::wire {

// The top three bits of an opcode.
enum class Service : u8 { rc = 0x00, uc = 0x20, ud = 0x60, congestion = 0x80 };

// The low five bits.
enum class Operation : u8 {
    send_first,
    send_middle,
    send_last,
    send_last_immediate,
    send_only,
    send_only_immediate,
    write_first,
    write_middle,
    write_last,
    write_last_immediate,
    write_only,
    write_only_immediate,
    read_request,
    read_response_first,
    read_response_middle,
    read_response_last,
    read_response_only,
    acknowledge,
    atomic_acknowledge,
    compare_swap,
    fetch_add,
    send_last_invalidate = 0x16,
    send_only_invalidate,
    flush = 0x1c,
    atomic_write,
};

constexpr u8 opcode(Service service, Operation operation) { return raw(service) | raw(operation); }
constexpr Service service_of(u8 opcode) { return static_cast<Service>(opcode & 0xe0); }
constexpr Operation operation_of(u8 opcode) { return static_cast<Operation>(opcode & 0x1f); }

// A congestion notification packet.
inline constexpr u8 cnp_opcode = raw(Service::congestion) | 1;

enum class Kind : u8 {
    invalid,
    cnp,
    send,
    write,
    read,
    atomic,
    flush,
    atomic_write,
    read_response,
    acknowledge,
    atomic_acknowledge
};

namespace trait {
inline constexpr u16 first = 1U << 0;
inline constexpr u16 last = 1U << 1;
inline constexpr u16 deth = 1U << 2;
inline constexpr u16 reth = 1U << 3;
inline constexpr u16 atomic_eth = 1U << 4;
inline constexpr u16 aeth = 1U << 5;
inline constexpr u16 atomic_ack_eth = 1U << 6;
inline constexpr u16 immediate = 1U << 7;
inline constexpr u16 invalidate = 1U << 8;
inline constexpr u16 feth = 1U << 9;
// The 8 bytes of an ATOMIC WRITE. They count as a header here, because their size is fixed.
inline constexpr u16 atomic_data = 1U << 10;
inline constexpr u16 only = first | last;
}  // namespace trait

inline constexpr u32 bth_size = 12;
inline constexpr u32 cnp_reserved_size = 16;

struct OpcodeInfo {
    Kind kind = Kind::invalid;
    // The BTH and every header after it.
    u8 header_size = 0;
    u16 traits = 0;

    [[nodiscard]] constexpr bool has(u16 wanted) const { return (traits & wanted) != 0; }
    [[nodiscard]] constexpr bool is_response() const {
        return kind == Kind::read_response || kind == Kind::acknowledge || kind == Kind::atomic_acknowledge;
    }
    [[nodiscard]] constexpr bool carries_payload() const {
        return kind == Kind::send || kind == Kind::write || kind == Kind::read_response;
    }
};

inline constexpr std::array<OpcodeInfo, 256> opcodes = [] {
    using namespace trait;
    using enum Operation;
    std::array<OpcodeInfo, 256> table{};
    const auto define = [&table](Service service, Operation operation, Kind kind, unsigned traits) {
        const auto size = [traits](unsigned header, u32 bytes) { return (traits & header) != 0 ? bytes : 0; };
        const u32 header_size = bth_size + size(deth, 8) + size(reth, 16) + size(atomic_eth, 28) + size(aeth, 4) +
                                size(atomic_ack_eth, 8) + size(immediate | invalidate, 4) + size(feth, 4) +
                                size(atomic_data, 8);
        table[opcode(service, operation)] = {kind, static_cast<u8>(header_size), static_cast<u16>(traits)};
    };
    for (const Service connected : {Service::rc, Service::uc}) {
        define(connected, send_first, Kind::send, first);
        define(connected, send_middle, Kind::send, 0);
        define(connected, send_last, Kind::send, last);
        define(connected, send_last_immediate, Kind::send, last | immediate);
        define(connected, send_only, Kind::send, only);
        define(connected, send_only_immediate, Kind::send, only | immediate);
        define(connected, write_first, Kind::write, first | reth);
        define(connected, write_middle, Kind::write, 0);
        define(connected, write_last, Kind::write, last);
        define(connected, write_last_immediate, Kind::write, last | immediate);
        define(connected, write_only, Kind::write, only | reth);
        define(connected, write_only_immediate, Kind::write, only | reth | immediate);
    }
    define(Service::rc, read_request, Kind::read, only | reth);
    define(Service::rc, read_response_first, Kind::read_response, first | aeth);
    define(Service::rc, read_response_middle, Kind::read_response, 0);
    define(Service::rc, read_response_last, Kind::read_response, last | aeth);
    define(Service::rc, read_response_only, Kind::read_response, only | aeth);
    define(Service::rc, acknowledge, Kind::acknowledge, only | aeth);
    define(Service::rc, atomic_acknowledge, Kind::atomic_acknowledge, only | aeth | atomic_ack_eth);
    define(Service::rc, compare_swap, Kind::atomic, only | atomic_eth);
    define(Service::rc, fetch_add, Kind::atomic, only | atomic_eth);
    define(Service::rc, send_last_invalidate, Kind::send, last | invalidate);
    define(Service::rc, send_only_invalidate, Kind::send, only | invalidate);
    define(Service::rc, flush, Kind::flush, only | feth | reth);
    define(Service::rc, atomic_write, Kind::atomic_write, only | reth | atomic_data);
    define(Service::ud, send_only, Kind::send, only | deth);
    define(Service::ud, send_only_immediate, Kind::send, only | deth | immediate);
    table[cnp_opcode] = {Kind::cnp, bth_size + cnp_reserved_size, only};
    return table;
}();

// The AETH's syndrome byte.
namespace syndrome {
inline constexpr u8 type_mask = 0x60;
inline constexpr u8 value_mask = 0x1f;
// An ACK that carries no credit count.
inline constexpr u8 ack = 0x1f;
inline constexpr u8 rnr_nak = 0x20;
inline constexpr u8 sequence_error = 0x60;
inline constexpr u8 invalid_request = 0x61;
inline constexpr u8 access_error = 0x62;
inline constexpr u8 operational_error = 0x63;
}  // namespace syndrome

}  // namespace pvroce::wire
