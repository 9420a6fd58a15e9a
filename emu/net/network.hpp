// Questions to the kernel about links, VLANs, routes and neighbours.
#pragma once

#include <map>
#include <memory>

#include "emu/base/address.hpp"
#include "emu/base/error.hpp"

struct nl_sock;

namespace pvroce::net {

class Network {
public:
    static Result<Network> open();

    // Whether the interface can carry frames now. IFF_RUNNING can say so up to a second later, because the kernel
    // updates it, and announces it, only once a second.
    [[nodiscard]] bool has_carrier(u32 interface) const;
    // The VLAN interfaces on top of one interface: their ids, by index.
    [[nodiscard]] std::map<u32, u16> vlans_on(u32 interface) const;
    // The router, or `dest` itself if it is on the link. Gives nothing if no route leaves by that interface.
    [[nodiscard]] std::optional<Gid> next_hop(u32 interface, const Gid& source, const Gid& dest) const;
    // Gives nothing until the neighbour has answered, and has the kernel ask it.
    [[nodiscard]] std::optional<Mac> neighbour(u32 interface, const Gid& address) const;

private:
    using Socket = std::unique_ptr<nl_sock, void (*)(nl_sock*)>;

    explicit Network(Socket socket) : socket_{std::move(socket)} {}

    Socket socket_;
};

}  // namespace pvroce::net
