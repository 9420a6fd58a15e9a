// Tells when the kernel has announced a change to any interface or address.
#pragma once

#include "emu/net/netlink.hpp"

namespace pvroce::net {

class ChangeMonitor {
public:
    static Result<ChangeMonitor> open();

    // Readable while announcements wait.
    [[nodiscard]] int fd() const;
    // Discards the announcements that wait, and says whether there were any. It does not block.
    [[nodiscard]] bool take_changes() const;

private:
    explicit ChangeMonitor(Owned<nl_sock> socket) : socket_{std::move(socket)} {}

    Owned<nl_sock> socket_;
};

}  // namespace pvroce::net
