// Verbs that the device lacks. Those that verbs.h implements inline find no call in the context, and fail the same way.
#include "client/verbs/context.hpp"
#include "client/verbs/mr_attributes.hpp"

// The headers that we build with may be older than these.
struct ibv_buf;
struct ibv_comp_cntr;
struct ibv_comp_cntr_caps;
struct ibv_comp_cntr_init_attr;
struct ibv_dmah;
struct ibv_dmah_init_attr;
struct ibv_qp_attach_comp_cntr_attr;

// So may the libibverbs that is loaded, while a program that looks a verb up by name finds ours all the same.
#define PVROCE_NEXT_OR(failure, verb, ...)                          \
    [&] {                                                           \
        const auto next = PVROCE_NEXT_AS(decltype(&(verb)), #verb); \
        return next != nullptr ? next(__VA_ARGS__) : (failure);     \
    }()

namespace pvroce::client {

PVROCE_EXPORT ibv_pd* ibv_import_pd(ibv_context* context, u32 pd_handle) {
    return is_ours(context) ? no_object(EOPNOTSUPP) : PVROCE_NEXT(ibv_import_pd)(context, pd_handle);
}

PVROCE_EXPORT void ibv_unimport_pd(ibv_pd* pd) {
    if (!is_ours(pd->context)) PVROCE_NEXT(ibv_unimport_pd)(pd);
}

PVROCE_EXPORT ibv_mr* ibv_import_mr(ibv_pd* pd, u32 mr_handle) {
    return is_ours(pd->context) ? no_object(EOPNOTSUPP) : PVROCE_NEXT(ibv_import_mr)(pd, mr_handle);
}

PVROCE_EXPORT void ibv_unimport_mr(ibv_mr* mr) {
    if (!is_ours(mr->context)) PVROCE_NEXT(ibv_unimport_mr)(mr);
}

PVROCE_EXPORT ibv_dm* ibv_import_dm(ibv_context* context, u32 dm_handle) {
    return is_ours(context) ? no_object(EOPNOTSUPP) : PVROCE_NEXT(ibv_import_dm)(context, dm_handle);
}

// A real device's command descriptor is a character device, and ours is a plain file.
PVROCE_EXPORT ibv_context* ibv_import_device(int cmd_fd) {
    struct stat status{};
    return fstat(cmd_fd, &status) == 0 && S_ISREG(status.st_mode) ? no_object(EOPNOTSUPP)
                                                                  : PVROCE_NEXT(ibv_import_device)(cmd_fd);
}

PVROCE_EXPORT ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, u64 offset, std::size_t length, u64 iova, int fd, int access) {
    return is_ours(pd->context) ? no_object(EOPNOTSUPP)
                                : PVROCE_NEXT(ibv_reg_dmabuf_mr)(pd, offset, length, iova, fd, access);
}

PVROCE_EXPORT int ibv_query_ece(ibv_qp* qp, ibv_ece* ece) {
    return is_ours(qp->context) ? error_code(EOPNOTSUPP) : PVROCE_NEXT(ibv_query_ece)(qp, ece);
}

PVROCE_EXPORT int ibv_set_ece(ibv_qp* qp, ibv_ece* ece) {
    return is_ours(qp->context) ? error_code(EOPNOTSUPP) : PVROCE_NEXT(ibv_set_ece)(qp, ece);
}

// Only a WRITE's last byte is ordered, not all of its data.
PVROCE_EXPORT int ibv_query_qp_data_in_order(ibv_qp* qp, ibv_wr_opcode op, u32 flags) {
    return is_ours(qp->context) ? 0 : PVROCE_NEXT(ibv_query_qp_data_in_order)(qp, op, flags);
}

PVROCE_EXPORT ibv_dmah* ibv_alloc_dmah(ibv_context* context, ibv_dmah_init_attr* attr) {
    return is_ours(context) ? no_object(EOPNOTSUPP)
                            : PVROCE_NEXT_OR(no_object(EOPNOTSUPP), ibv_alloc_dmah, context, attr);
}

// NOLINTNEXTLINE(bugprone-reserved-identifier): libibverbs' name.
PVROCE_EXPORT int _ibv_query_comp_cntr_caps(ibv_context* context, ibv_comp_cntr_caps* caps, std::size_t caps_size) {
    std::memset(static_cast<void*>(caps), 0, caps_size);
    return is_ours(context)
               ? error_code(EOPNOTSUPP)
               : PVROCE_NEXT_OR(error_code(EOPNOTSUPP), _ibv_query_comp_cntr_caps, context, caps, caps_size);
}

PVROCE_EXPORT ibv_comp_cntr* ibv_create_comp_cntr(ibv_context* context, ibv_comp_cntr_init_attr* cc_attr) {
    return is_ours(context) ? no_object(EOPNOTSUPP)
                            : PVROCE_NEXT_OR(no_object(EOPNOTSUPP), ibv_create_comp_cntr, context, cc_attr);
}

PVROCE_EXPORT int ibv_qp_attach_comp_cntr(ibv_qp* qp, ibv_comp_cntr* comp_cntr, ibv_qp_attach_comp_cntr_attr* attr) {
    return is_ours(qp->context) ? error_code(EOPNOTSUPP)
                                : PVROCE_NEXT_OR(error_code(EOPNOTSUPP), ibv_qp_attach_comp_cntr, qp, comp_cntr, attr);
}

// Our buffers are ordinary memory, for which ENODATA is the documented answer.
PVROCE_EXPORT int ibv_export_buf_dmabuf_fd(ibv_buf* buf) {
    return Buffer::is_ours(reinterpret_cast<const Buffer*>(buf))
               ? minus_one(ENODATA)
               : PVROCE_NEXT_OR(minus_one(EOPNOTSUPP), ibv_export_buf_dmabuf_fd, buf);
}

// The rest take an object that only a real device can have made.

PVROCE_EXPORT int ibv_dealloc_dmah(ibv_dmah* dmah) {
    return PVROCE_NEXT_OR(error_code(EOPNOTSUPP), ibv_dealloc_dmah, dmah);
}

PVROCE_EXPORT int ibv_dm_export_dmabuf_fd(ibv_dm* dm) {
    return PVROCE_NEXT_OR(minus_one(EOPNOTSUPP), ibv_dm_export_dmabuf_fd, dm);
}

PVROCE_EXPORT int ibv_destroy_comp_cntr(ibv_comp_cntr* comp_cntr) {
    return PVROCE_NEXT_OR(error_code(EOPNOTSUPP), ibv_destroy_comp_cntr, comp_cntr);
}

PVROCE_EXPORT int ibv_set_comp_cntr(ibv_comp_cntr* comp_cntr, u64 value) {
    return PVROCE_NEXT_OR(error_code(EOPNOTSUPP), ibv_set_comp_cntr, comp_cntr, value);
}

PVROCE_EXPORT int ibv_set_err_comp_cntr(ibv_comp_cntr* comp_cntr, u64 value) {
    return PVROCE_NEXT_OR(error_code(EOPNOTSUPP), ibv_set_err_comp_cntr, comp_cntr, value);
}

PVROCE_EXPORT int ibv_inc_comp_cntr(ibv_comp_cntr* comp_cntr, u64 amount) {
    return PVROCE_NEXT_OR(error_code(EOPNOTSUPP), ibv_inc_comp_cntr, comp_cntr, amount);
}

PVROCE_EXPORT int ibv_inc_err_comp_cntr(ibv_comp_cntr* comp_cntr, u64 amount) {
    return PVROCE_NEXT_OR(error_code(EOPNOTSUPP), ibv_inc_err_comp_cntr, comp_cntr, amount);
}

PVROCE_EXPORT int ibv_read_comp_cntr(ibv_comp_cntr* comp_cntr, u64* value) {
    return PVROCE_NEXT_OR(error_code(EOPNOTSUPP), ibv_read_comp_cntr, comp_cntr, value);
}

PVROCE_EXPORT int ibv_read_err_comp_cntr(ibv_comp_cntr* comp_cntr, u64* value) {
    return PVROCE_NEXT_OR(error_code(EOPNOTSUPP), ibv_read_err_comp_cntr, comp_cntr, value);
}

}  // namespace pvroce::client
