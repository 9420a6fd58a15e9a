#include "client/verbs/sanitized_calls.hpp"

#include "client/verbs/opcodes.hpp"

namespace pvroce::client {
namespace {

// Replaces a function pointer with one that runs `Around` unchecked, and gives that the former function too. `Around`
// is a lambda without captures, so each use of this template has a type, and so a variable, of its own.
template <class Result, class... Arguments, class Around>
void wrap(Result (*&call)(Arguments...), Around /*around*/) {
    static constinit std::atomic<Result (*)(Arguments...)> plain{nullptr};
    plain = call;
    call = [](Arguments... arguments) -> Result {
        const sanitizers::Unchecked unchecked;
        return Around{}(plain.load(), arguments...);
    };
}

template <auto Call, class Object>
void wrap_unchecked(Object& object) {
    wrap(object.*Call, [](auto plain, auto... arguments) { return plain(arguments...); });
}

// A completion does not say where its bytes went, so a buffer counts as initialised from the post that offers it.
void mark_targets(ibv_context* context, const ibv_sge* sges, std::size_t count) {
    const Context& own = context_of(context);
    for (const ibv_sge& sge : std::span{sges, std::min<std::size_t>(count, abi::limits::sges)}) {
        const RegisteredMr* const mr = own.registered_mrs.find(abi::key_slot(Key{sge.lkey}));
        if (mr != nullptr && mr->key == sge.lkey && contains(mr->iova, mr->length, sge.addr, sge.length))
            sanitizers::mark_initialised(mr->at(sge.addr), sge.length);
    }
}

template <class Queue>
int post_marked(int (*plain)(Queue*, ibv_recv_wr*, ibv_recv_wr**), Queue* queue, ibv_recv_wr* first,
                ibv_recv_wr** bad_wr) {
    for (const ibv_recv_wr* wr = first; wr != nullptr; wr = wr->next)
        mark_targets(queue->context, wr->sg_list, wr->num_sge);
    sanitizers::note_post();
    const int error = plain(queue, first, bad_wr);
    if (error != 0) sanitizers::mark_initialised(static_cast<const void*>(bad_wr), sizeof(void*));
    return error;
}

int poll_noted(int error) {
    if (error == 0) sanitizers::note_completion();
    return error;
}

}  // namespace

void wrap_for_sanitizers(Context& context) {
    if (!sanitizers::is_any_present()) return;
    ibv_context_ops& calls = context.context.ops;
    wrap(calls.post_send, [](auto plain, ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** bad_wr) {
        for (const ibv_send_wr* wr = first; wr != nullptr; wr = wr->next) {
            if (opcode_of_verb(wr->opcode).sges == queue::Sges::scatter)
                mark_targets(qp->context, wr->sg_list, wr->num_sge);
        }
        sanitizers::note_post();
        const int error = plain(qp, first, bad_wr);
        if (error != 0) sanitizers::mark_initialised(static_cast<const void*>(bad_wr), sizeof(void*));
        return error;
    });
    wrap(calls.post_recv, [](auto... arguments) { return post_marked(arguments...); });
    wrap(calls.post_srq_recv, [](auto... arguments) { return post_marked(arguments...); });
    wrap(calls.poll_cq, [](auto plain, ibv_cq* cq, int most, ibv_wc* completions) {
        const int count = plain(cq, most, completions);
        if (count > 0) sanitizers::note_completion();
        if (count > 0) sanitizers::mark_initialised(completions, count * sizeof *completions);
        return count;
    });
    wrap(context.query_device_ex, [](auto plain, ibv_context* base, const auto* input, auto* to, std::size_t size) {
        sanitizers::mark_initialised(to, size);
        return plain(base, input, to, size);
    });
    wrap(context.query_port, [](auto plain, ibv_context* base, u8 port, auto* to, std::size_t size) {
        sanitizers::mark_initialised(to, size);
        return plain(base, port, to, size);
    });
    wrap(context.query_rt_values, [](auto plain, ibv_context* base, ibv_values_ex* values) {
        sanitizers::mark_initialised(values, sizeof *values);
        return plain(base, values);
    });
    wrap_unchecked<&ibv_context_ops::req_notify_cq>(calls);
    wrap_unchecked<&ibv_context_ops::alloc_mw>(calls);
    wrap_unchecked<&ibv_context_ops::dealloc_mw>(calls);
    wrap_unchecked<&ibv_context_ops::bind_mw>(calls);
    wrap_unchecked<&verbs_context::create_cq_ex>(context);
    wrap_unchecked<&verbs_context::create_qp_ex>(context);
    wrap_unchecked<&verbs_context::create_srq_ex>(context);
    wrap_unchecked<&verbs_context::advise_mr>(context);
}

void wrap_for_sanitizers(Cq& cq) {
    if (!sanitizers::is_any_present()) return;
    wrap(cq.start_poll, [](auto plain, auto... arguments) { return poll_noted(plain(arguments...)); });
    wrap(cq.next_poll, [](auto plain, auto... arguments) { return poll_noted(plain(arguments...)); });
}

void wrap_for_sanitizers(Qp& qp) {
    if (!sanitizers::is_any_present()) return;
    wrap(qp.wr_complete, [](auto plain, ibv_qp_ex* extended) {
        Qp& own = *static_cast<Qp*>(extended);
        for (u32 index = own.batch_start; own.batch_error == 0 && index != own.sq.tail; ++index) {
            const auto* const wqe = reinterpret_cast<const abi::SendWqe*>(own.sq.slot(index));
            if (queue::opcode_of(wqe->opcode).sges == queue::Sges::scatter)
                mark_targets(own.qp_base.context, reinterpret_cast<const ibv_sge*>(wqe + 1), wqe->num_sge);
        }
        sanitizers::note_post();
        return plain(extended);
    });
    wrap_unchecked<&ibv_qp_ex::wr_set_inline_data>(qp);
    wrap_unchecked<&ibv_qp_ex::wr_set_inline_data_list>(qp);
    wrap_unchecked<&ibv_qp_ex::wr_set_sge_list>(qp);
    wrap_unchecked<&ibv_qp_ex::wr_bind_mw>(qp);
}

}  // namespace pvroce::client
