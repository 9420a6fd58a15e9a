// What the kernel says of one of its interfaces.
#pragma once

#include <net/if.h>
#include <net/if_arp.h>
#include <sys/ioctl.h>

#include "emu/base/address.hpp"
#include "emu/base/fd.hpp"

namespace pvroce::net {

struct Interface {
    // Gives nothing if there is none of that name.
    static std::optional<Interface> find(const std::string& name) {
        const Fd control{socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
        ifreq request{};
        name.copy(request.ifr_name, IFNAMSIZ - 1);
        const auto ask = [&](unsigned long question) { return ioctl(control.get(), question, &request) == 0; };
        Interface found;
        if (name.size() >= IFNAMSIZ || !ask(SIOCGIFINDEX)) return std::nullopt;
        found.index = request.ifr_ifindex;
        found.running = ask(SIOCGIFFLAGS) && (request.ifr_flags & IFF_RUNNING) != 0;
        if (ask(SIOCGIFMTU)) found.mtu = static_cast<u32>(request.ifr_mtu);
        if (ask(SIOCGIFHWADDR) && request.ifr_hwaddr.sa_family == ARPHRD_ETHER)
            found.mac = load<Mac>(bytes_of(request.ifr_hwaddr.sa_data).data());
        return found;
    }

    int index = 0;
    // It is up, and has a carrier.
    bool running = false;
    u32 mtu = 0;
    // Only Ethernet has one.
    std::optional<Mac> mac;
};

}  // namespace pvroce::net
