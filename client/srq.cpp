// Making, changing and destroying SRQs.
#include "client/queues.hpp"

namespace pvroce::client {
namespace {

ibv_srq* make_srq(ibv_pd* pd, void* srq_context, ibv_srq_attr& attributes) {
    Context& context = context_of(pd->context);
    if (attributes.max_wr == 0 || attributes.max_wr > context.capabilities.max_srq_wr ||
        attributes.max_sge > context.capabilities.max_srq_sge) {
        return no_object(EINVAL);
    }
    const u32 depth = std::bit_ceil(attributes.max_wr);
    const u32 sges = std::max(attributes.max_sge, 1U);
    const std::lock_guard lock{context.mutex};
    const auto block = context.allocate(1 + abi::ring_pages(depth, abi::recv_stride(sges)));
    if (!block) return no_object(ENOMEM);
    const auto reply =
        context.link.call(abi::CreateSrq{block->address(), pd->handle, block->pages, {depth, sges, 0, 0}, 0});
    if (!reply) {
        context.release(*block);
        return no_object(reply.error());
    }
    auto* const srq = new Srq{{pd->context, srq_context, pd, reply->handle}};
    srq->block = *block;
    srq->ring.lay({context.at(*block), abi::host_layout.recv, context.at(*block, 1), depth, abi::recv_stride(sges)},
                  sges);
    attributes.max_wr = depth;
    attributes.max_sge = sges;
    return context.srqs[reply->handle] = srq;
}

ibv_srq* make_extended_srq(ibv_context* /*context*/, ibv_srq_init_attr_ex* attributes) {
    const u32 mask = attributes->comp_mask;
    if ((mask & IBV_SRQ_INIT_ATTR_TYPE) != 0 && attributes->srq_type != IBV_SRQT_BASIC) return no_object(EOPNOTSUPP);
    if ((mask & IBV_SRQ_INIT_ATTR_PD) == 0 || attributes->pd == nullptr) return no_object(EINVAL);
    return make_srq(attributes->pd, attributes->srq_context, attributes->attr);
}

}  // namespace

void install_srq_calls(Context& context) { context.create_srq_ex = make_extended_srq; }

PVROCE_EXPORT ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
    if (!is_ours(pd->context)) return PVROCE_NEXT(ibv_create_srq)(pd, srq_init_attr);
    return make_srq(pd, srq_init_attr->srq_context, srq_init_attr->attr);
}

PVROCE_EXPORT int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* srq_attr, int srq_attr_mask) {
    if (!is_ours(srq->context)) return PVROCE_NEXT(ibv_modify_srq)(srq, srq_attr, srq_attr_mask);
    const abi::ModifySrq command{
        srq->handle, static_cast<u32>(srq_attr_mask), {srq_attr->max_wr, 0, srq_attr->srq_limit, 0}};
    return error_code(context_of(srq->context).link.status_of(command));
}

PVROCE_EXPORT int ibv_query_srq(ibv_srq* srq, ibv_srq_attr* srq_attr) {
    if (!is_ours(srq->context)) return PVROCE_NEXT(ibv_query_srq)(srq, srq_attr);
    const auto reply = context_of(srq->context).link.call(abi::QuerySrq{srq->handle});
    if (!reply) return error_code(reply.error());
    *srq_attr = {reply->max_wr, reply->max_sge, reply->limit};
    return 0;
}

PVROCE_EXPORT int ibv_destroy_srq(ibv_srq* srq) {
    if (!is_ours(srq->context)) return PVROCE_NEXT(ibv_destroy_srq)(srq);
    Context& context = context_of(srq->context);
    auto* const own = static_cast<Srq*>(srq);
    {
        const std::lock_guard lock{context.mutex};
        if (const int error = context.link.destroy(abi::DestroySrq{srq->handle})) return error_code(error);
        context.srqs.erase(srq->handle);
        context.release(own->block);
    }
    await_acknowledgements(srq->mutex, srq->cond, srq->events_completed, own->async_events);
    delete own;
    return 0;
}

}  // namespace pvroce::client
