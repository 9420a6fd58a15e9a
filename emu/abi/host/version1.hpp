// What a library that speaks version 1 of the host protocol does differently.
//
// It maps one segment, and never asks for another. It makes QPs and SRQs with PVRDMA's own commands. There and here, a
// queue's `directory` is its offset in that segment. Its RegisterMr has no `is_remapping`.
#pragma once

#include "emu/abi/host/protocol.hpp"

namespace pvroce::abi::host::version1 {

inline constexpr u64 segment_bytes = u64{16} << 30;

struct CreateCq {
    static constexpr Command command = code(Extension::version1_create_cq);
    using Reply = abi::CreateCq::Reply;
    abi::CreateCq cq;
    u32 channel;
};
static_assert(sizeof(CreateCq) == 32);

struct ResizeCq {
    static constexpr Command command = code(Extension::version1_resize_cq);
    using Reply = NoReply;
    abi::CreateCq cq;
    u32 handle;
    u32 entries;
};
static_assert(sizeof(ResizeCq) == 32);

struct ResizeSrq {
    static constexpr Command command = code(Extension::version1_resize_srq);
    using Reply = NoReply;
    abi::CreateSrq srq;
    u32 handle;
};
static_assert(sizeof(ResizeSrq) == 48);

}  // namespace pvroce::abi::host::version1
