// Opens the device, for a build with AddressSanitizer. With an argument, it then reads freed memory.
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef OWN_OPTIONS
const char* __asan_default_options(void) { return OWN_OPTIONS; }
#endif

int main(int count, char** arguments) {
    struct ibv_device** const list = ibv_get_device_list(NULL);
    struct ibv_context* const context = list != NULL && list[0] != NULL ? ibv_open_device(list[0]) : NULL;
    struct rdma_event_channel* const channel = rdma_create_event_channel();
    if (context == NULL || channel == NULL) return 1;
    printf("%s opened %s\n", arguments[0], ibv_get_device_name(context->device));
    fflush(stdout);
    rdma_destroy_event_channel(channel);
    ibv_free_device_list(list);
    if (count > 1) printf("%p\n", (void*)list[0]);
    return ibv_close_device(context);
}
