#include "emu/net/change_monitor.hpp"

#include <linux/rtnetlink.h>
#include <netlink/netlink.h>

#include "emu/base/fail.hpp"

namespace pvroce::net {

Result<ChangeMonitor> ChangeMonitor::open() {
    PVROCE_LET(socket, open_route_socket());
    const int status =
        nl_socket_add_memberships(socket.get(), RTNLGRP_LINK, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV6_IFADDR, RTNLGRP_NONE);
    if (status < 0) return fail(Cause::system_error, "netlink: {}", nl_geterror(status));
    return ChangeMonitor{std::move(socket)};
}

int ChangeMonitor::fd() const { return nl_socket_get_fd(socket_.get()); }

// Callers read the whole state again, so no announcement is parsed, and one that overflowed the socket counts too.
bool ChangeMonitor::take_changes() const {
    bool changed = false;
    while (recv(fd(), nullptr, 0, MSG_DONTWAIT) >= 0 || errno == ENOBUFS) changed = true;
    return changed;
}

}  // namespace pvroce::net
