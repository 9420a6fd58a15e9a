// Ways into the opcode table from libibverbs' numbers, and back. All are derived from the table at compile time.
#pragma once

#include <infiniband/verbs.h>

#include "emu/queue/opcodes.hpp"

namespace pvroce::client {

namespace detail {
inline constexpr auto opcodes_by_verb = [] {
    std::array<queue::Opcode, 32> table{};
    for (const queue::Opcode& row : queue::opcodes) {
        if (row.verbs.wr != queue::no_verb) table.at(row.verbs.wr) = row;
    }
    return table;
}();

// The opcodes of receive completions are in no row, and are the same in both.
inline constexpr auto wc_opcodes_by_cqe = [] {
    std::array<u8, 256> table{};
    for (u32 opcode = 0; opcode < table.size(); ++opcode) table.at(opcode) = static_cast<u8>(opcode);
    for (const queue::Opcode& row : queue::opcodes) {
        if (row.verbs.wc != queue::no_verb) table.at(row.cqe) = row.verbs.wc;
    }
    return table;
}();
}  // namespace detail

// Takes any number. One that is no ibv_wr_opcode of ours gives a row that is not valid.
constexpr const queue::Opcode& opcode_of_verb(u32 wr_opcode) {
    return detail::opcodes_by_verb[std::min<std::size_t>(wr_opcode, detail::opcodes_by_verb.size() - 1)];
}
static_assert(!opcode_of_verb(~0U).is_valid());

constexpr ibv_wc_opcode wc_opcode_of(u32 cqe_opcode) {
    return static_cast<ibv_wc_opcode>(detail::wc_opcodes_by_cqe[static_cast<u8>(cqe_opcode)]);
}
static_assert(wc_opcode_of(PVRDMA_WC_RECV) == IBV_WC_RECV &&
              wc_opcode_of(PVRDMA_WC_RECV_RDMA_WITH_IMM) == IBV_WC_RECV_RDMA_WITH_IMM);

// The ibv_qp_create_send_ops_flags that a type of QP has.
constexpr u64 send_ops_flags_of(abi::QpType type) {
    u64 flags = 0;
    for (const queue::Opcode& row : queue::opcodes) {
        if (row.verbs.send_ops_bit != queue::no_verb && row.works_on(type)) flags |= u64{1} << row.verbs.send_ops_bit;
    }
    return flags;
}

namespace flush = abi::flush;

// The table has plain numbers, so they are checked here against every name that rdma-core 44 has.
constexpr bool has_numbers(u32 wqe_opcode, ibv_wr_opcode wr, ibv_wc_opcode wc, u64 send_ops_flag) {
    const queue::Opcode& row = queue::opcode_of(wqe_opcode);
    return opcode_of_verb(wr).wqe == wqe_opcode && wc_opcode_of(row.cqe) == wc &&
           u64{1} << row.verbs.send_ops_bit == send_ops_flag;
}
static_assert(has_numbers(PVRDMA_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE));
static_assert(has_numbers(PVRDMA_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE,
                          IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM));
static_assert(has_numbers(PVRDMA_WR_SEND, IBV_WR_SEND, IBV_WC_SEND, IBV_QP_EX_WITH_SEND));
static_assert(has_numbers(PVRDMA_WR_SEND_WITH_IMM, IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, IBV_QP_EX_WITH_SEND_WITH_IMM));
static_assert(has_numbers(PVRDMA_WR_SEND_WITH_INV, IBV_WR_SEND_WITH_INV, IBV_WC_SEND, IBV_QP_EX_WITH_SEND_WITH_INV));
static_assert(has_numbers(PVRDMA_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WC_RDMA_READ, IBV_QP_EX_WITH_RDMA_READ));
static_assert(has_numbers(PVRDMA_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP,
                          IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP));
static_assert(has_numbers(PVRDMA_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_FETCH_ADD,
                          IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD));
static_assert(has_numbers(PVRDMA_WR_LOCAL_INV, IBV_WR_LOCAL_INV, IBV_WC_LOCAL_INV, IBV_QP_EX_WITH_LOCAL_INV));
static_assert(has_numbers(PVRDMA_WR_BIND_MW, IBV_WR_BIND_MW, IBV_WC_BIND_MW, IBV_QP_EX_WITH_BIND_MW));
static_assert(has_numbers(abi::wr_atomic_write, IBV_WR_ATOMIC_WRITE, IBV_WC_ATOMIC_WRITE, IBV_QP_EX_WITH_ATOMIC_WRITE));
#ifdef PVROCE_VERBS_HAS_FLUSH
static_assert(has_numbers(abi::wr_flush, IBV_WR_FLUSH, IBV_WC_FLUSH, IBV_QP_EX_WITH_FLUSH));
static_assert(flush::global == IBV_FLUSH_GLOBAL && flush::persistent == IBV_FLUSH_PERSISTENT &&
              flush::whole_mr == IBV_FLUSH_MR);
static_assert(abi::access::flush_global == IBV_ACCESS_FLUSH_GLOBAL &&
              abi::access::flush_persistent == IBV_ACCESS_FLUSH_PERSISTENT);
#endif

}  // namespace pvroce::client
