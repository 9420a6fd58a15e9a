// PDs, MRs and memory windows.
#include "client/memory/process_maps.hpp"
#include "client/memory/shared_pages.hpp"
#include "client/verbs/context.hpp"

namespace pvroce::client {

struct Mr : ibv_mr {
    std::unique_ptr<SharedPages> pages;
    u64 iova = 0;
    unsigned access = 0;
};

namespace {

// Flags in this range are hints, which a device may ignore.
constexpr unsigned optional_access = IBV_ACCESS_OPTIONAL_FIRST * 0x3ffU;
constexpr unsigned known_access = (IBV_ACCESS_HUGETLB << 1) - 1;

// Takes the place of the registration that `mr` holds, if any, or leaves that as it was.
int register_into(Mr& mr, ibv_pd* pd, void* start, std::size_t length, u64 iova, unsigned access) {
    Context& context = context_of(pd->context);
    const auto address = reinterpret_cast<u64>(start);
    if ((access & IBV_ACCESS_ON_DEMAND) != 0) return EOPNOTSUPP;
    if (length > context.capabilities.max_mr_size || (access & ~(known_access | optional_access)) != 0)
        return refuse(pd->context, EINVAL, "ibv_reg_mr: an MR cannot have %zu bytes and access flags %#x", length,
                      access);
    if (const bool writes = (access & IBV_ACCESS_LOCAL_WRITE) != 0; !is_accessible(address, length, writes))
        return refuse(pd->context, EFAULT, "ibv_reg_mr: the %zu bytes at %p are not all mapped and %s", length, start,
                      writes ? "writable" : "readable");

    auto pages = std::make_unique<SharedPages>(address, length);
    const std::span parts{pages->parts};
    Extras extras{{reinterpret_cast<const u8*>(parts.data()), parts.size_bytes()}, pages->file};
    const auto reply =
        context.link.call(abi::host::RegisterMr{address, length, iova, pd->handle, access, mr.handle}, &extras);
    if (!reply) return reply.error();
    static_cast<ibv_mr&>(mr) = {pd->context, pd, start, length, reply->handle, raw(reply->lkey), raw(reply->rkey)};
    mr.iova = (access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : iova;
    mr.access = access;
    mr.pages = std::move(pages);
    context.copied_mr(mr.lkey) = {};
    if (!mr.pages->cover_all())
        context.copied_mr(mr.lkey) = {mr.lkey, pd, mr.iova, length, static_cast<const u8*>(start)};
    return 0;
}

// The entry is cleared first, because another thread may be given the key's slot as soon as it is free.
int deregister(const Mr& mr) {
    Context& context = context_of(mr.context);
    if (context.is_closed()) return 0;
    const CopiedMr entry = std::exchange(context.copied_mr(mr.lkey), {});
    const int error = context.link.destroy(abi::DestroyMr{mr.handle});
    if (error != 0) context.copied_mr(mr.lkey) = entry;
    return error;
}

ibv_mr* register_mr(ibv_pd* pd, void* start, std::size_t length, u64 iova, unsigned access) {
    auto mr = std::make_unique<Mr>();
    if (const int error = register_into(*mr, pd, start, length, iova, access)) {
        mr.reset();
        return no_object(error);
    }
    Context& context = context_of(pd->context);
    const std::lock_guard lock{context.mutex};
    context.mrs.insert(mr.get());
    return mr.release();
}

ibv_mw* allocate_window(ibv_pd* pd, ibv_mw_type type) {
    const auto reply = context_of(pd->context).link.call(abi::host::CreateWindow{pd->handle, type});
    if (!reply) return no_object(reply.error());
    return new ibv_mw{pd->context, pd, raw(reply->rkey), reply->handle, type};
}

int free_window(ibv_mw* window) {
    const int error = context_of(window->context).link.destroy(abi::host::DestroyWindow{window->handle});
    if (error == 0) delete window;
    return error_code(error);
}

}  // namespace

void install_window_calls(Context& context) {
    context.context.ops.alloc_mw = allocate_window;
    context.context.ops.dealloc_mw = free_window;
}

void release_pages(Context& context) {
    for (Mr* const mr : context.mrs) mr->pages.reset();
}

PVROCE_EXPORT ibv_pd* ibv_alloc_pd(ibv_context* context) {
    if (!is_ours(context)) return PVROCE_NEXT(ibv_alloc_pd)(context);
    const auto reply = context_of(context).link.call(abi::CreatePd{});
    return reply ? new ibv_pd{context, reply->handle} : no_object(reply.error());
}

PVROCE_EXPORT int ibv_dealloc_pd(ibv_pd* pd) {
    if (!is_ours(pd->context)) return PVROCE_NEXT(ibv_dealloc_pd)(pd);
    const int error = context_of(pd->context).link.destroy(abi::DestroyPd{pd->handle});
    if (error == 0) delete pd;
    return error_code(error);
}

PVROCE_EXPORT ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, std::size_t length, int access) {
    if (!is_ours(pd->context)) return PVROCE_NEXT(ibv_reg_mr)(pd, addr, length, access);
    return register_mr(pd, addr, length, reinterpret_cast<u64>(addr), access);
}

PVROCE_EXPORT ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, std::size_t length, u64 iova, int access) {
    if (!is_ours(pd->context)) return PVROCE_NEXT(ibv_reg_mr_iova)(pd, addr, length, iova, access);
    return register_mr(pd, addr, length, iova, access);
}

PVROCE_EXPORT ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, std::size_t length, u64 iova, unsigned access) {
    if (!is_ours(pd->context)) return PVROCE_NEXT(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
    return register_mr(pd, addr, length, iova, access);
}

// The keys stay the same. After a failure the MR is still good, which is what this error code means.
PVROCE_EXPORT int ibv_rereg_mr(ibv_mr* mr, int flags, ibv_pd* pd, void* addr, std::size_t length, int access) {
    if (!is_ours(mr->context)) return PVROCE_NEXT(ibv_rereg_mr)(mr, flags, pd, addr, length, access);
    Mr& old = *static_cast<Mr*>(mr);
    const bool moves = (flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0;
    const bool changes_access = (flags & IBV_REREG_MR_CHANGE_ACCESS) != 0;
    if ((flags & IBV_REREG_MR_CHANGE_PD) == 0) pd = mr->pd;
    int error = EINVAL;
    if ((flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) == 0 && (changes_access || access == 0) && pd != nullptr &&
        pd->context == mr->context) {
        error = register_into(old, pd, moves ? addr : mr->addr, moves ? length : mr->length,
                              moves ? reinterpret_cast<u64>(addr) : old.iova, changes_access ? access : old.access);
    }
    return error_code(error) == 0 ? 0 : IBV_REREG_MR_ERR_INPUT;
}

PVROCE_EXPORT int ibv_dereg_mr(ibv_mr* mr) {
    if (!is_ours(mr->context)) return PVROCE_NEXT(ibv_dereg_mr)(mr);
    Mr* const own = static_cast<Mr*>(mr);
    if (const int error = deregister(*own)) return error_code(error);
    Context& context = context_of(mr->context);
    const std::unique_ptr<Mr> doomed{own};
    const std::lock_guard lock{context.mutex};
    context.mrs.erase(own);
    return 0;
}

}  // namespace pvroce::client
