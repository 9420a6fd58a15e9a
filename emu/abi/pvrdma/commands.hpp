// PVRDMA commands. Each body follows a Request header, and its Reply follows a Response header.
#pragma once

#include "emu/abi/pvrdma/verbs.hpp"

namespace pvroce::abi {

enum class Command : u32 {
    query_port,
    query_pkey,
    create_pd,
    destroy_pd,
    create_mr,
    destroy_mr,
    create_cq,
    resize_cq,
    destroy_cq,
    create_qp,
    modify_qp,
    query_qp,
    destroy_qp,
    create_context,
    destroy_context,
    bind_gid,
    unbind_gid,
    create_srq,
    modify_srq,
    query_srq,
    destroy_srq,
};

inline constexpr u32 response_flag = 1U << 31;

struct Request {
    u64 tag;
    Command command;
    u32 reserved;
    alignas(8) std::array<u8, 168> body;

    template <class Body>
    static Request of(const Body& body) {
        static_assert(sizeof body <= sizeof Request::body);
        Request request{0, Body::command, 0, {}};
        store(request.body.data(), body);
        return request;
    }
};
static_assert(sizeof(Request) == 184 && offsetof(Request, body) == 16);

struct Response {
    u64 tag;
    u32 acknowledged;
    u8 error;
    std::array<u8, 3> reserved;
    alignas(8) std::array<u8, 160> body;
};
static_assert(sizeof(Response) == 176 && offsetof(Response, body) == 16);

// The driver waits for no interrupt after a command with this reply.
struct NoReply {};
// The driver waits, though only for the header.
struct EmptyReply {};

struct HandleReply {
    u32 handle;
};

template <Command Code, class ReplyBody>
struct HandleCommand {
    static constexpr Command command = Code;
    using Reply = ReplyBody;
    u32 handle;
};

using CreatePd = HandleCommand<Command::create_pd, HandleReply>;
using DestroyPd = HandleCommand<Command::destroy_pd, NoReply>;
using DestroyMr = HandleCommand<Command::destroy_mr, NoReply>;
using DestroyCq = HandleCommand<Command::destroy_cq, NoReply>;
using QueryQp = HandleCommand<Command::query_qp, QpAttributes>;
using DestroyQp = HandleCommand<Command::destroy_qp, NoReply>;
using DestroyContext = HandleCommand<Command::destroy_context, NoReply>;
using QuerySrq = HandleCommand<Command::query_srq, SrqAttributes>;
using DestroySrq = HandleCommand<Command::destroy_srq, NoReply>;

struct QueryPort {
    static constexpr Command command = Command::query_port;
    using Reply = PortAttributes;
    u8 port;
};

struct QueryPkey {
    static constexpr Command command = Command::query_pkey;
    using Reply = u16;
    u8 port;
    u8 index;
};
static_assert(sizeof(QueryPkey) == 2);

struct CreateContext {
    static constexpr Command command = Command::create_context;
    using Reply = HandleReply;
    u64 doorbell_frame;
};

struct CreateMr {
    static constexpr Command command = Command::create_mr;
    static constexpr u32 physical = 1U << 0;
    static constexpr u32 fast_registration = 1U << 1;
    struct Reply {
        u32 handle;
        Key lkey;
        Key rkey;
    };
    u64 start;
    u64 length;
    GuestAddress directory;
    u32 pd;
    u32 access;
    u32 flags;
    u32 pages;
};
static_assert(sizeof(CreateMr) == 40 && offsetof(CreateMr, pd) == 24 && sizeof(CreateMr::Reply) == 12);

struct CreateCq {
    static constexpr Command command = Command::create_cq;
    struct Reply {
        u32 handle;
        u32 depth;
    };
    GuestAddress directory;
    u32 context;
    u32 depth;
    u32 pages;
};
static_assert(sizeof(CreateCq) == 24 && offsetof(CreateCq, pages) == 16);

struct CreateSrq {
    static constexpr Command command = Command::create_srq;
    using Reply = HandleReply;
    GuestAddress directory;
    u32 pd;
    u32 pages;
    SrqAttributes attributes;
    u8 type;
};
static_assert(sizeof(CreateSrq) == 40 && offsetof(CreateSrq, type) == 32);

struct ModifySrq {
    static constexpr Command command = Command::modify_srq;
    using Reply = NoReply;
    u32 handle;
    u32 mask;
    SrqAttributes attributes;
};
static_assert(sizeof(ModifySrq) == 24);

struct CreateQp {
    static constexpr Command command = Command::create_qp;
    struct Reply {
        Qpn number;
        u32 handle;
        QpCapacity capacity;
    };
    GuestAddress directory;
    u32 pd;
    u32 send_cq;
    u32 recv_cq;
    u32 srq;
    QpCapacity capacity;
    u32 lkey;
    u32 access;
    u16 pages;
    // Without the first page, which holds the ring indices.
    u16 send_pages;
    u16 max_atomic_argument;
    u8 signal_all;
    QpType type;
    u8 has_srq;
};
static_assert(sizeof(CreateQp) == 64 && offsetof(CreateQp, pages) == 52 && offsetof(CreateQp, has_srq) == 60 &&
              sizeof(CreateQp::Reply) == 28);

struct ModifyQp {
    static constexpr Command command = Command::modify_qp;
    using Reply = EmptyReply;
    u32 handle;
    u32 mask;
    QpAttributes attributes;
};
static_assert(sizeof(ModifyQp) == 168);

struct BindGid {
    static constexpr Command command = Command::bind_gid;
    static constexpr u8 roce_v2 = 1U << 1;
    using Reply = NoReply;
    // The driver sends constants in these two.
    u32 mtu;
    u32 vlan;
    u32 index;
    Gid gid;
    u8 type;
};
static_assert(sizeof(BindGid) == 32 && offsetof(BindGid, type) == 28);

struct UnbindGid {
    static constexpr Command command = Command::unbind_gid;
    using Reply = NoReply;
    u32 index;
    Gid gid;
};
static_assert(sizeof(UnbindGid) == 20);

}  // namespace pvroce::abi
