// Builds completion queue entries.
#pragma once

#include "emu/abi/pvrdma/work.hpp"

namespace pvroce::queue {

inline abi::Cqe new_cqe(u64 wr_id, u32 qp_handle, u32 opcode) {
    abi::Cqe entry{};
    entry.wr_id = wr_id;
    entry.qp = qp_handle;
    entry.opcode = opcode;
    entry.port_num = 1;
    return entry;
}

// The completion of a request that is flushed because its QP is in the error state.
inline abi::Cqe flush_cqe(u64 wr_id, u32 qp_handle, bool is_receive) {
    abi::Cqe entry = new_cqe(wr_id, qp_handle, is_receive ? PVRDMA_WC_RECV : PVRDMA_WC_SEND);
    entry.status = PVRDMA_WC_WR_FLUSH_ERR;
    return entry;
}

}  // namespace pvroce::queue
