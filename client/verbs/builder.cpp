// The ibv_wr_*() posting API. A batch is published whole, or not at all.
#include "client/verbs/send_queue.hpp"

namespace pvroce::client {
namespace {

// Applies a step to the request being built, unless the batch has already failed.
template <class Step>
void build(ibv_qp_ex* extended, Step step) {
    Qp& qp = *static_cast<Qp*>(extended);
    if (qp.batch_error == 0) qp.batch_error = qp.building != nullptr ? step(qp, *qp.building) : EINVAL;
}

// Starts a request, and has `fill` set its own fields.
template <class Fill>
void start_request(ibv_qp_ex* extended, u32 opcode, Fill fill) {
    Qp& qp = *static_cast<Qp*>(extended);
    if (qp.batch_error == 0)
        qp.batch_error = begin_request(qp, queue::opcode_of(opcode), qp.wr_id, qp.wr_flags, qp.building);
    if (qp.batch_error == 0) fill(*qp.building);
}

template <u32 Opcode>
void with_word(ibv_qp_ex* qp, u32 immediate_or_key) {
    start_request(qp, Opcode, [=](abi::SendWqe& wqe) { wqe.ex.imm_data = immediate_or_key; });
}

template <u32 Opcode>
void with_remote(ibv_qp_ex* qp, u32 rkey, u64 address) {
    start_request(qp, Opcode, [=](abi::SendWqe& wqe) { set_remote(wqe, address, rkey); });
}

void with_atomic(ibv_qp_ex* qp, u32 opcode, u32 rkey, u64 address, u64 compare_add, u64 swap) {
    start_request(qp, opcode, [=](abi::SendWqe& wqe) { wqe.wr.atomic = {address, compare_add, swap, rkey, 0}; });
}

void with_operands(ibv_qp_ex* qp, u32 opcode, const abi::RemoteOperands& operands) {
    start_request(qp, opcode, [&](abi::SendWqe& wqe) { store(writable_bytes_of(wqe.wr).data(), operands); });
}

void add_atomic_write(ibv_qp_ex* qp, u32 rkey, u64 address, const void* data) {
    abi::RemoteOperands operands{.address = address, .rkey = Key{rkey}};
    std::memcpy(operands.data.data(), data, operands.data.size());
    with_operands(qp, abi::wr_atomic_write, operands);
}

// A packet has only a few bits for the placement and the selectivity, and 32 for the length. A value that was cut to
// fit would flush something else, so it is refused.
void add_flush(ibv_qp_ex* extended, u32 rkey, u64 address, std::size_t length, u8 placement, u8 selectivity) {
    const auto sent_length = static_cast<u32>(std::min<std::size_t>(length, ~u32{0}));
    with_operands(extended, abi::wr_flush, {address, Key{rkey}, sent_length, placement, selectivity, {}});
    build(extended, [=](const Qp& qp, abi::SendWqe& /*wqe*/) {
        const ibv_qp& base = qp.qp_base;
        if (placement == 0 || (placement & ~(flush::global | flush::persistent)) != 0 || selectivity > flush::whole_mr)
            return refuse_post(base.context, EINVAL, "QP %u: a FLUSH cannot have placement type %u and selectivity %u",
                               base.qp_num, placement, selectivity);
        if (selectivity != flush::whole_mr && sent_length != length)
            return refuse_post(base.context, EINVAL,
                               "QP %u: a FLUSH of a range cannot have %zu bytes: keep under 4 GiB, or use IBV_FLUSH_MR",
                               base.qp_num, length);
        return 0;
    });
}

void add_sges(ibv_qp_ex* extended, std::size_t count, const ibv_sge* sges) {
    build(extended, [=](const Qp& qp, abi::SendWqe& wqe) { return set_sges(qp, wqe, sges, count); });
}

void add_inline(ibv_qp_ex* extended, std::size_t count, const ibv_data_buf* pieces) {
    build(extended, [=](const Qp& qp, abi::SendWqe& wqe) {
        return set_inline(qp, wqe, std::span{pieces, count}, [](const ibv_data_buf& piece) {
            return ConstBytes{static_cast<const u8*>(piece.addr), piece.length};
        });
    });
}

template <class... Arguments>
void unsupported(ibv_qp_ex* qp, Arguments... /*arguments*/) {
    static_cast<Qp*>(qp)->batch_error = EOPNOTSUPP;
}

void start_batch(ibv_qp_ex* extended) {
    Qp& qp = *static_cast<Qp*>(extended);
    qp.sq.lock.lock();
    qp.batch_start = qp.sq.tail;
    qp.batch_error = 0;
    qp.building = nullptr;
    qp.batch_binds.clear();
}

void abort_batch(ibv_qp_ex* extended) {
    Qp& qp = *static_cast<Qp*>(extended);
    qp.sq.tail = qp.batch_start;
    qp.sq.lock.unlock();
}

int complete_batch(ibv_qp_ex* extended) {
    Qp& qp = *static_cast<Qp*>(extended);
    if (const int error = qp.batch_error) {
        abort_batch(extended);
        return error_code(error);
    }
    for (const auto& [window, key] : qp.batch_binds) window->rkey = key;
    publish_requests(qp, qp.batch_start);
    qp.sq.lock.unlock();
    return 0;
}

}  // namespace

void install_builder_calls(Qp& qp) {
    qp.wr_start = start_batch;
    qp.wr_complete = complete_batch;
    qp.wr_abort = abort_batch;
    qp.wr_send = [](ibv_qp_ex* each) { with_word<PVRDMA_WR_SEND>(each, 0); };
    qp.wr_send_imm = with_word<PVRDMA_WR_SEND_WITH_IMM>;
    qp.wr_send_inv = with_word<PVRDMA_WR_SEND_WITH_INV>;
    qp.wr_local_inv = with_word<PVRDMA_WR_LOCAL_INV>;
    qp.wr_rdma_read = with_remote<PVRDMA_WR_RDMA_READ>;
    qp.wr_rdma_write = with_remote<PVRDMA_WR_RDMA_WRITE>;
    qp.wr_rdma_write_imm = [](ibv_qp_ex* each, u32 rkey, u64 address, __be32 immediate) {
        start_request(each, PVRDMA_WR_RDMA_WRITE_WITH_IMM, [=](abi::SendWqe& wqe) {
            set_remote(wqe, address, rkey);
            wqe.ex.imm_data = immediate;
        });
    };
    qp.wr_atomic_cmp_swp = [](ibv_qp_ex* each, u32 rkey, u64 address, u64 compare, u64 swap) {
        with_atomic(each, PVRDMA_WR_ATOMIC_CMP_AND_SWP, rkey, address, compare, swap);
    };
    qp.wr_atomic_fetch_add = [](ibv_qp_ex* each, u32 rkey, u64 address, u64 add) {
        with_atomic(each, PVRDMA_WR_ATOMIC_FETCH_AND_ADD, rkey, address, add, 0);
    };
    qp.wr_bind_mw = [](ibv_qp_ex* each, ibv_mw* window, u32 rkey, const ibv_mw_bind_info* range) {
        with_word<PVRDMA_WR_BIND_MW>(each, 0);
        build(each, [=](Qp& own, abi::SendWqe& wqe) {
            const int error = set_binding(wqe, window, IBV_MW_TYPE_2, rkey, *range);
            if (error == 0) own.batch_binds.emplace_back(window, key_after_bind(*window, rkey));
            return error;
        });
    };
    qp.wr_set_ud_addr = [](ibv_qp_ex* each, ibv_ah* ah, u32 qpn, u32 qkey) {
        build(each, [=](const Qp& own, abi::SendWqe& wqe) { return set_destination(own, wqe, ah, qpn, qkey); });
    };
    qp.wr_set_sge_list = add_sges;
    qp.wr_set_sge = [](ibv_qp_ex* each, u32 lkey, u64 address, u32 length) {
        const ibv_sge sge{address, length, lkey};
        add_sges(each, 1, &sge);
    };
    qp.wr_set_inline_data_list = add_inline;
    qp.wr_set_inline_data = [](ibv_qp_ex* each, void* data, std::size_t length) {
        const ibv_data_buf piece{data, length};
        add_inline(each, 1, &piece);
    };
    qp.wr_send_tso = unsupported;
    qp.wr_set_xrc_srqn = unsupported;
    qp.wr_atomic_write = add_atomic_write;
    // wr_flush comes next. It is set by its place, so that it works for a program that has a newer verbs.h than ours.
    auto* call = reinterpret_cast<u8*>(&qp.wr_atomic_write + 1);
    store(call, &add_flush);
#ifdef PVROCE_VERBS_HAS_FLUSH
    static_assert(offsetof(ibv_qp_ex, wr_flush) == offsetof(ibv_qp_ex, wr_atomic_write) + sizeof qp.wr_atomic_write &&
                  std::is_same_v<decltype(qp.wr_flush), decltype(&add_flush)>);
#endif
    // The rest of the structure is calls that we lack, however many this verbs.h or a newer one has.
    void (*const lacking)(ibv_qp_ex*) = unsupported;
    while ((call += sizeof lacking) < reinterpret_cast<u8*>(qp.newer_calls.end())) store(call, lacking);
}

}  // namespace pvroce::client
