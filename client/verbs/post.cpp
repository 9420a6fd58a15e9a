// ibv_post_send(), and receives. None of these waits for the daemon, or makes a system call while it is awake and all
// goes well.
#include "client/verbs/send_queue.hpp"

namespace pvroce::client {
namespace {

int write_request(Qp& qp, const ibv_send_wr& wr, ibv_mw_type window_type) {
    const queue::Opcode& opcode = opcode_of_verb(wr.opcode);
    // ibv_send_wr has no fields for the operands of FLUSH and ATOMIC WRITE, so only ibv_wr_*() can post those.
    if (!opcode.is_valid() || opcode.is_host_only()) return EOPNOTSUPP;
    abi::SendWqe* slot = nullptr;
    if (const int error = begin_request(qp, opcode, wr.wr_id, wr.send_flags, slot)) return error;
    abi::SendWqe& wqe = *slot;
    wqe.ex.imm_data = wr.imm_data;
    if (opcode.operation == queue::Operation::local_invalidate) return 0;
    if (opcode.operation == queue::Operation::bind_window) {
        const int error = set_binding(wqe, wr.bind_mw.mw, window_type, wr.bind_mw.rkey, wr.bind_mw.bind_info);
        if (error == 0) wr.bind_mw.mw->rkey = key_after_bind(*wr.bind_mw.mw, wr.bind_mw.rkey);
        return error;
    }
    if (qp.qp_base.qp_type == IBV_QPT_UD) {
        if (const int error = set_destination(qp, wqe, wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey))
            return error;
    } else if (opcode.is_atomic()) {
        wqe.wr.atomic = {wr.wr.atomic.remote_addr, wr.wr.atomic.compare_add, wr.wr.atomic.swap, wr.wr.atomic.rkey, 0};
    } else {
        set_remote(wqe, wr.wr.rdma.remote_addr, wr.wr.rdma.rkey);
    }
    const auto count = static_cast<u32>(wr.num_sge);
    if (count > qp.sq.max_sges) return too_many_sges(qp, count);
    if ((wr.send_flags & IBV_SEND_INLINE) == 0 || opcode.sges != queue::Sges::gather)
        return set_sges(qp, wqe, wr.sg_list, count);
    return set_inline(qp, wqe, std::span<const ibv_sge>{wr.sg_list, count},
                      [](const ibv_sge& sge) { return ConstBytes{std::bit_cast<const u8*>(sge.addr), sge.length}; });
}

int post_chain(Qp& qp, ibv_send_wr* wr, ibv_send_wr** bad_wr, ibv_mw_type window_type) {
    const std::lock_guard lock{qp.sq.lock};
    const u32 start = qp.sq.tail;
    int error = 0;
    for (; wr != nullptr && error == 0; wr = wr->next) {
        const u32 before = qp.sq.tail;
        error = write_request(qp, *wr, window_type);
        if (error == 0) continue;
        qp.sq.tail = before;
        *bad_wr = wr;
    }
    if (qp.sq.tail != start) publish_requests(qp, start);
    return error_code(error);
}

int post_send(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
    return post_chain(Qp::of(qp), wr, bad_wr, IBV_MW_TYPE_2);
}

int bind_window(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* binding) {
    ibv_send_wr wr{};
    wr.wr_id = binding->wr_id;
    wr.opcode = IBV_WR_BIND_MW;
    wr.send_flags = binding->send_flags;
    wr.bind_mw = {window, ibv_inc_rkey(window->rkey), binding->bind_info};
    ibv_send_wr* bad_wr = nullptr;
    return post_chain(Qp::of(qp), &wr, &bad_wr, IBV_MW_TYPE_1);
}

int post_receives(ibv_context* context, WorkRing& ring, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
    context_of(context).link.check_not_forked();
    const std::lock_guard lock{ring.lock};
    int error = 0;
    for (; wr != nullptr; wr = wr->next) {
        const auto count = static_cast<u32>(wr->num_sge);
        if (count > ring.max_sges) {
            error =
                refuse_post(context, EINVAL, "a receive has %u SGEs, and its queue allows %u", count, ring.max_sges);
        } else if (!ring.has_room()) {
            // Correct programs post until this happens, so it is not explained.
            error = ENOMEM;
        }
        if (error != 0) break;
        u8* const slot = ring.claim_slot();
        store(slot, abi::RecvWqe{wr->wr_id, count, 0});
        for (u32 i = 0; i < count; ++i) store(slot + sizeof(abi::RecvWqe) + i * sizeof(ibv_sge), wr->sg_list[i]);
    }
    ring.publish_and_fence();
    if (error != 0) *bad_wr = wr;
    return error_code(error);
}

int post_recv(ibv_qp* base, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
    if (base->srq != nullptr || base->state == IBV_QPS_RESET) {
        *bad_wr = wr;
        return error_code(refuse_post(base->context, EINVAL, "QP %u: %s", base->qp_num,
                                      base->srq != nullptr ? "it has an SRQ, so use ibv_post_srq_recv"
                                                           : "a receive was posted before the QP was in INIT"));
    }
    Qp& qp = Qp::of(base);
    const int error = post_receives(base->context, qp.rq, wr, bad_wr);
    const u32 status = qp.status->load();
    if (abi::qp_status::recv_needs_doorbell(status)) context_of(base->context).ring(base->handle, status);
    return error;
}

}  // namespace

void install_post_calls(Context& context) {
    ibv_context_ops& calls = context.context.ops;
    calls.post_send = post_send;
    calls.post_recv = post_recv;
    calls.bind_mw = bind_window;
    calls.post_srq_recv = [](ibv_srq* srq, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
        return post_receives(srq->context, static_cast<Srq*>(srq)->ring, wr, bad_wr);
    };
}

}  // namespace pvroce::client
