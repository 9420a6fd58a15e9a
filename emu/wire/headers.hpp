// The transport headers of one packet, in host order. The opcode says which fields count.
#pragma once

#include "emu/base/bytes.hpp"
#include "emu/wire/opcode.hpp"

namespace pvroce::wire {

struct Headers {
    u8 opcode = 0;
    bool solicited = false;
    bool ack_request = false;
    u8 syndrome = 0;
    u16 pkey = 0xffff;
    // The FETH's two fields: where a FLUSH has to place data, and whether that of a range or of the whole MR.
    u8 placement = 0;
    u8 selectivity = 0;
    Qpn dest_qp{};
    Psn psn{};
    u32 msn = 0;
    u32 qkey = 0;
    Qpn source_qp{};
    Key rkey{};
    u32 length = 0;
    // Immediate data in host order, or the key to invalidate.
    u32 immediate = 0;
    u64 address = 0;
    // The swap or add operand of an atomic request, and the original value in its acknowledgement. For an ATOMIC
    // WRITE, the bytes as they are to lie in memory.
    u64 operand = 0;
    u64 compare = 0;

    [[nodiscard]] const OpcodeInfo& info() const { return opcodes[opcode]; }
    bool operator==(const Headers&) const = default;
};

inline void write_headers(u8* to, const Headers& headers, u32 padding) {
    const OpcodeInfo& info = opcodes[headers.opcode];
    to[0] = headers.opcode;
    to[1] = static_cast<u8>((headers.solicited ? 0x80 : 0) | padding << 4);
    store_big<u16>(to + 2, headers.pkey);
    store_big<u32>(to + 4, raw(headers.dest_qp) & mask_24_bits);
    store_big<u32>(to + 8, (headers.ack_request ? 1U << 31 : 0) | headers.psn.value());
    to += bth_size;
    if (info.has(trait::deth)) {
        store_big<u32>(to, headers.qkey);
        store_big<u32>(to + 4, raw(headers.source_qp));
        to += 8;
    } else if (info.has(trait::reth)) {
        if (info.has(trait::feth)) {
            store_big<u32>(to, (headers.selectivity & 3U) << 4 | (headers.placement & 15U));
            to += 4;
        }
        if (info.has(trait::atomic_data)) store(to + 16, headers.operand);
        store_big<u64>(to, headers.address);
        store_big<u32>(to + 8, raw(headers.rkey));
        store_big<u32>(to + 12, headers.length);
        to += 16;
    } else if (info.has(trait::atomic_eth)) {
        store_big<u64>(to, headers.address);
        store_big<u32>(to + 8, raw(headers.rkey));
        store_big<u64>(to + 12, headers.operand);
        store_big<u64>(to + 20, headers.compare);
    } else if (info.has(trait::aeth)) {
        store_big<u32>(to, u32{headers.syndrome} << 24 | (headers.msn & mask_24_bits));
        if (info.has(trait::atomic_ack_eth)) store_big<u64>(to + 4, headers.operand);
    } else if (info.kind == Kind::cnp) {
        constexpr u8 becn = 0x40;
        (to - bth_size)[4] = becn;
        std::memset(to, 0, cnp_reserved_size);
    }
    if (info.has(trait::immediate | trait::invalidate)) store_big<u32>(to, headers.immediate);
}

// The caller has checked that the opcode's header_size bytes are there.
inline void read_headers(const u8* from, Headers& headers) {
    headers.opcode = from[0];
    headers.solicited = (from[1] & 0x80) != 0;
    headers.pkey = load_big<u16>(from + 2);
    headers.dest_qp = Qpn{load_big<u32>(from + 4) & mask_24_bits};
    headers.ack_request = (from[8] & 0x80) != 0;
    headers.psn = Psn{load_big<u32>(from + 8)};
    const OpcodeInfo info = headers.info();
    from += bth_size;
    if (info.has(trait::deth)) {
        headers.qkey = load_big<u32>(from);
        headers.source_qp = Qpn{load_big<u32>(from + 4) & mask_24_bits};
        from += 8;
    } else if (info.has(trait::reth)) {
        if (info.has(trait::feth)) {
            headers.selectivity = from[3] >> 4 & 3;
            headers.placement = from[3] & 15;
            from += 4;
        }
        if (info.has(trait::atomic_data)) headers.operand = load<u64>(from + 16);
        headers.address = load_big<u64>(from);
        headers.rkey = Key{load_big<u32>(from + 8)};
        headers.length = load_big<u32>(from + 12);
        from += 16;
    } else if (info.has(trait::atomic_eth)) {
        headers.address = load_big<u64>(from);
        headers.rkey = Key{load_big<u32>(from + 8)};
        headers.operand = load_big<u64>(from + 12);
        headers.compare = load_big<u64>(from + 20);
    } else if (info.has(trait::aeth)) {
        headers.syndrome = from[0];
        headers.msn = load_big<u32>(from) & mask_24_bits;
        if (info.has(trait::atomic_ack_eth)) headers.operand = load_big<u64>(from + 4);
    }
    if (info.has(trait::immediate | trait::invalidate)) headers.immediate = load_big<u32>(from);
}

}  // namespace pvroce::wire
