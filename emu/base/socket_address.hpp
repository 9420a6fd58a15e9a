// An IP address and a port, as sockets give and take them.
#pragma once

#include <netinet/in.h>

#include "emu/base/address.hpp"

namespace pvroce {

// Conversions for AF_INET and AF_INET6. Any other family gives nothing.
struct SocketAddress {
    Gid gid;
    u16 port = 0;
    u32 scope = 0;

    static std::optional<SocketAddress> from(const sockaddr* address);
    [[nodiscard]] sockaddr_in6 to_sockaddr() const;
    [[nodiscard]] bool is_wildcard() const { return gid.is_ipv4() ? load<u32>(gid.ipv4()) == 0 : gid.is_empty(); }
};

}  // namespace pvroce
