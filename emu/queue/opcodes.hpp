// The opcode table: all that the back ends and the client library know about a kind of send request, but for how it
// is executed.
#pragma once

#include "emu/abi/pvrdma/work.hpp"
#include "emu/base/qp_error.hpp"

namespace pvroce::queue {

// What a request does. Requests that differ only in their immediate data or invalidation share an operation.
enum class Operation : u8 {
    none,
    send,
    write,
    read,
    compare_swap,
    fetch_add,
    atomic_write,
    flush,
    // These three change keys on the requester's own device, and send nothing.
    local_invalidate,
    fast_register,
    bind_window,
};

// What the 32-bit word that some requests carry means to the responder.
enum class Word : u8 { none, immediate, invalidate };

// What a request does with its SGEs: nothing, send their bytes, or fill them from the response.
enum class Sges : u8 { unused, gather, scatter };

namespace on {
inline constexpr u8 rc = 1U << raw(abi::QpType::rc);
inline constexpr u8 connected = rc | 1U << raw(abi::QpType::uc);
inline constexpr u8 all = connected | 1U << raw(abi::QpType::ud) | 1U << raw(abi::QpType::gsi);
}  // namespace on

// In the columns of libibverbs' numbers, marks an opcode that only a guest's kernel can post.
inline constexpr u8 no_verb = 0xff;

struct Opcode {
    // The opcode in a WQE, and in its CQE.
    u8 wqe = PVRDMA_WR_ERROR;
    u8 cqe = PVRDMA_WC_SEND;
    Operation operation = Operation::none;
    Word word = Word::none;
    Sges sges = Sges::unused;
    // The QP types that have it.
    u8 qp_types = 0;
    // The access that the responder's MR has to allow. FLUSH names its own.
    u8 access = 0;
    // Whether it takes one of the responder's max_dest_rd_atomic resources, and ends with a response, not an ACK.
    bool awaits_response = false;
    // What explanations call it.
    Work work = Work::none;
    // The low five bits of the BTH opcodes of a message's first, middle and last packets, and of a lone packet.
    struct Bth {
        u8 first, middle, last, only;
    } bth{};
    // Its ibv_wr_opcode, its ibv_wc_opcode, and its bit in ibv_qp_create_send_ops_flags. They are numbers because
    // older headers lack some of the names.
    struct Verbs {
        u8 wr, wc, send_ops_bit;
    } verbs{no_verb, no_verb, no_verb};

    [[nodiscard]] constexpr bool is_valid() const { return operation != Operation::none; }
    [[nodiscard]] constexpr bool is_local() const { return operation >= Operation::local_invalidate; }
    [[nodiscard]] constexpr bool takes_receive() const {
        return operation == Operation::send || word == Word::immediate;
    }
    [[nodiscard]] constexpr bool is_atomic() const { return work == Work::atomic; }
    // PVRDMA's own opcodes end at PVRDMA_WR_ERROR.
    [[nodiscard]] constexpr bool is_host_only() const { return wqe > PVRDMA_WR_ERROR; }
    [[nodiscard]] constexpr bool works_on(abi::QpType type) const { return (qp_types >> raw(type) & 1) != 0; }
};

inline constexpr auto opcodes = [] {
    using O = Operation;
    namespace access = abi::access;
    // clang-format off
    return std::to_array<Opcode>({
        {PVRDMA_WR_RDMA_WRITE,           PVRDMA_WC_RDMA_WRITE,  O::write,            Word::none,       Sges::gather,  on::connected, access::remote_write,  false, Work::write,        {6, 7, 8, 10},   {0, 1, 0}},
        {PVRDMA_WR_RDMA_WRITE_WITH_IMM,  PVRDMA_WC_RDMA_WRITE,  O::write,            Word::immediate,  Sges::gather,  on::connected, access::remote_write,  false, Work::write,        {6, 7, 9, 11},   {1, 1, 1}},
        {PVRDMA_WR_SEND,                 PVRDMA_WC_SEND,        O::send,             Word::none,       Sges::gather,  on::all,       0,                     false, Work::send,         {0, 1, 2, 4},    {2, 0, 2}},
        {PVRDMA_WR_SEND_WITH_IMM,        PVRDMA_WC_SEND,        O::send,             Word::immediate,  Sges::gather,  on::all,       0,                     false, Work::send,         {0, 1, 3, 5},    {3, 0, 3}},
        {PVRDMA_WR_SEND_WITH_INV,        PVRDMA_WC_SEND,        O::send,             Word::invalidate, Sges::gather,  on::rc,        0,                     false, Work::send,         {0, 1, 22, 23},  {9, 0, 9}},
        {PVRDMA_WR_RDMA_READ,            PVRDMA_WC_RDMA_READ,   O::read,             Word::none,       Sges::scatter, on::rc,        access::remote_read,   true,  Work::read,         {.only = 12},    {4, 2, 4}},
        {PVRDMA_WR_ATOMIC_CMP_AND_SWP,   PVRDMA_WC_COMP_SWAP,   O::compare_swap,     Word::none,       Sges::scatter, on::rc,        access::remote_atomic, true,  Work::atomic,       {.only = 19},    {5, 3, 5}},
        {PVRDMA_WR_ATOMIC_FETCH_AND_ADD, PVRDMA_WC_FETCH_ADD,   O::fetch_add,        Word::none,       Sges::scatter, on::rc,        access::remote_atomic, true,  Work::atomic,       {.only = 20},    {6, 4, 6}},
        {PVRDMA_WR_LOCAL_INV,            PVRDMA_WC_LOCAL_INV,   O::local_invalidate, Word::none,       Sges::unused,  on::connected, 0,                     false, Work::none,         {},              {7, 6, 7}},
        {PVRDMA_WR_FAST_REG_MR,          PVRDMA_WC_FAST_REG_MR, O::fast_register,    Word::none,       Sges::unused,  on::connected, 0,                     false, Work::none,         {},              {no_verb, no_verb, no_verb}},
        {PVRDMA_WR_BIND_MW,              PVRDMA_WC_BIND_MW,     O::bind_window,      Word::none,       Sges::unused,  on::connected, 0,                     false, Work::none,         {},              {8, 5, 8}},
        {abi::wr_flush,                  abi::wc_flush,         O::flush,            Word::none,       Sges::unused,  on::rc,        0,                     true,  Work::flush,        {.only = 28},    {14, 8, 11}},
        {abi::wr_atomic_write,           abi::wc_atomic_write,  O::atomic_write,     Word::none,       Sges::unused,  on::rc,        access::remote_write,  true,  Work::atomic_write, {.only = 29},    {15, 9, 12}},
    });
    // clang-format on
}();

namespace detail {
inline constexpr auto opcodes_by_wqe = [] {
    std::array<Opcode, 32> table{};
    for (const Opcode& row : opcodes) table.at(row.wqe) = row;
    return table;
}();
}  // namespace detail

// Takes any number. One that is no opcode gives a row that is not valid.
constexpr const Opcode& opcode_of(u32 wqe_opcode) {
    return detail::opcodes_by_wqe[wqe_opcode < detail::opcodes_by_wqe.size() ? wqe_opcode : u32{PVRDMA_WR_ERROR}];
}

}  // namespace pvroce::queue
