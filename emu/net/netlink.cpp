#include "emu/net/netlink.hpp"

#include <netlink/netlink.h>

#include "emu/base/fail.hpp"

namespace pvroce::net {

Result<Owned<nl_sock>> open_route_socket() {
    Owned<nl_sock> socket{nl_socket_alloc(), nl_socket_free};
    if (const int status = socket ? nl_connect(socket.get(), NETLINK_ROUTE) : -NLE_NOMEM; status < 0)
        return fail(Cause::system_error, "netlink: {}", nl_geterror(status));
    // Each request then has exactly one answer, so none is left behind for the next request to read.
    nl_socket_disable_auto_ack(socket.get());
    return socket;
}

}  // namespace pvroce::net
