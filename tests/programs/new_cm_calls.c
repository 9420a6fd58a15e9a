// The calls that librdmacm has gained since rdma-core 56. It is built against a current release's headers.
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(void) {
    struct rdma_event_channel* const channel = rdma_create_event_channel();
    struct rdma_cm_id* id;
    struct rdma_cm_event* event;
    struct rdma_addrinfo* found;
    const uint64_t argument = 0x1122334455667788;
    if (channel == NULL || rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) != 0) return 1;
    if (rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 42, argument) != 0 || rdma_get_cm_event(channel, &event) != 0)
        return 2;
    if (event->id != id || event->event != RDMA_CM_EVENT_USER || event->status != 42 || event->param.arg != argument)
        return 3;
    rdma_ack_cm_event(event);

    if (rdma_resolve_addrinfo(id, "127.0.0.1", "7471", NULL) != 0 || rdma_get_cm_event(channel, &event) != 0) return 4;
    if (event->event != RDMA_CM_EVENT_ADDRINFO_RESOLVED || rdma_query_addrinfo(id, &found) != 0) return 5;
    rdma_ack_cm_event(event);
    const struct sockaddr_in* const address = (struct sockaddr_in*)found->ai_dst_addr;
    printf("resolved %s port %d\n", inet_ntoa(address->sin_addr), ntohs(address->sin_port));
    return rdma_destroy_id(id);
}
