// Send and receive queues, and the checked private copies of their requests.
#pragma once

#include "emu/abi/limits.hpp"
#include "emu/abi/pvrdma/work.hpp"
#include "emu/queue/shared_ring.hpp"

namespace pvroce::queue {

struct SgeList {
    u32 count = 0;
    u64 length = 0;
    std::array<abi::Sge, abi::limits::sges> entries;
};

struct SendRequest {
    abi::SendWqe wqe;
    // Points into the ring when the data stands in place of the SGEs.
    const u8* inline_data = nullptr;
    SgeList sges;

    [[nodiscard]] bool has(u32 flag) const { return (wqe.send_flags & flag) != 0; }

    QpError check(abi::QpType type, u32 mtu) const {
        const u32 opcode = wqe.opcode;
        const bool is_atomic = opcode == PVRDMA_WR_ATOMIC_CMP_AND_SWP || opcode == PVRDMA_WR_ATOMIC_FETCH_AND_ADD;
        const bool receives_data = is_atomic || opcode == PVRDMA_WR_RDMA_READ;
        if (!abi::supports(type, opcode) || (receives_data && inline_data != nullptr))
            return {Cause::bad_opcode, {opcode}};
        if (is_atomic && sges.length < sizeof(u64)) return {Cause::bad_length, {sges.length, sizeof(u64)}};
        const u32 longest = type == abi::QpType::ud || type == abi::QpType::gsi ? mtu : abi::limits::message_bytes;
        if (sges.length > longest) return {Cause::bad_length, {sges.length, longest}};
        return {};
    }
};

// The status of a send request that fails before it leaves.
inline abi::WcStatus local_status(Cause cause, u32 opcode) {
    switch (cause) {
    case Cause::bad_length: return PVRDMA_WC_LOC_LEN_ERR;
    case Cause::bad_sge_count:
    case Cause::bad_opcode:
    case Cause::bad_gid:
    case Cause::gid_not_on_card:
    case Cause::card_error:
    case Cause::request_changed: return PVRDMA_WC_LOC_QP_OP_ERR;
    default: return abi::is_local(opcode) ? PVRDMA_WC_MW_BIND_ERR : PVRDMA_WC_LOC_PROT_ERR;
    }
}

struct RecvRequest {
    u64 wr_id = 0;
    SgeList sges;
};

struct WorkQueue : SharedRing {
    WorkQueue() = default;
    WorkQueue(const SharedRing& ring, u32 sge_limit) : SharedRing{ring}, max_sges{sge_limit} {}

    [[nodiscard]] u64 wr_id(u32 count) const { return load_once<u64>(slot(count)); }

    QpError read(u32 count, SendRequest& request) const {
        const u8* const from = slot(count);
        request.wqe = load_once<abi::SendWqe>(from);
        request.inline_data = nullptr;
        // A guest's driver passes the flag on, but always writes SGEs.
        if (max_inline == 0 || !request.has(abi::send_flag::inline_data)) {
            return read_sges(from + sizeof(abi::SendWqe), request.wqe.num_sge, request.sges);
        }
        request.inline_data = from + sizeof(abi::SendWqe);
        request.sges.count = 0;
        request.sges.length = request.wqe.total_len;
        if (request.wqe.total_len > max_inline) return {Cause::bad_length, {request.wqe.total_len, max_inline}};
        return {};
    }

    QpError read(u32 count, RecvRequest& request) const {
        const u8* const from = slot(count);
        const auto wqe = load_once<abi::RecvWqe>(from);
        request.wr_id = wqe.wr_id;
        return read_sges(from + sizeof wqe, wqe.num_sge, request.sges);
    }

    u32 max_sges = 0;
    u32 max_inline = 0;
    // Whether `head` has moved since it was last published.
    bool retired = false;

private:
    QpError read_sges(const u8* from, u32 count, SgeList& sges) const {
        sges.count = 0;
        sges.length = 0;
        if (count > max_sges) return {Cause::bad_sge_count, {count, max_sges}};
        for (; sges.count < count; ++sges.count) {
            sges.entries[sges.count] = load_once<abi::Sge>(from + sges.count * sizeof(abi::Sge));
            sges.length += sges.entries[sges.count].length;
        }
        return {};
    }
};

}  // namespace pvroce::queue
