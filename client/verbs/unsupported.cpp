// Verbs that the device lacks. Those that verbs.h implements inline find no call in the context, and fail the same way.
#include "client/verbs/context.hpp"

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

}  // namespace pvroce::client
