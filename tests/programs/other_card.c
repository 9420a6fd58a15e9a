// Stands in for libibverbs with a real card, as far as making and destroying an MR.
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
    if (addr == NULL) {
        errno = EFAULT;
        return NULL;
    }
    struct ibv_mr* const mr = malloc(sizeof *mr);
    if (mr != NULL) *mr = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = addr, .length = length};
    return mr;
}

int ibv_dereg_mr(struct ibv_mr* mr) {
    free(mr);
    return 0;
}
