// The kernel's sockets under --udp, and the control messages that stand in for a packet's IP header on them.
#pragma once

#include <sys/socket.h>

#include <vector>

#include "emu/base/fail.hpp"
#include "emu/base/fd.hpp"
#include "emu/base/socket_address.hpp"
#include "emu/wire/builder.hpp"

namespace pvroce::pmd {

// Gives that many sockets on port 4791, of one address or of all. Packets are dealt among them by QP number.
Result<std::vector<Fd>> open_udp_sockets(const std::optional<Gid>& address, u32 count);
// Gives a socket that receives a multicast group's datagrams from these interfaces.
Result<Fd> open_group_socket(const Gid& group, std::span<const u32> interfaces);
// For the errno of a bind() to port 4791.
Failure failure_to_bind_roce_port();

// Room for the address and the control messages of one datagram.
struct Envelope {
    // Prepares a message to be received into.
    void lend_to(msghdr& message) {
        message.msg_name = &peer;
        message.msg_namelen = sizeof peer;
        message.msg_control = control.data();
        message.msg_controllen = control.size();
    }
    // Prepares a message to be sent with the addresses, traffic class and hop limit of a frame. `interface` may be 0
    // unless one of its addresses is link-local or multicast. `segment_size` is 0 for one packet alone.
    void address(msghdr& message, const u8* frame, u32 interface, u32 segment_size);

    sockaddr_in6 peer;
    alignas(cmsghdr) std::array<u8, 224> control;
};

// What the kernel says of a received datagram.
struct Arrival {
    explicit Arrival(const msghdr& message);

    // It has no MACs.
    wire::Route route;
    // It is 0 unless the datagram holds several packets.
    u32 segment_size = 0;
};

// An ICMP error, or the kernel's own refusal of a datagram that is too long.
struct SocketError {
    Gid peer;
    int code;
    // The MTU, if the code is EMSGSIZE.
    u32 mtu;
    // Whether a firewall has said that it refuses the packets.
    bool is_prohibited;
};

// Gives nothing if the socket's error queue is empty.
std::optional<SocketError> read_socket_error(int socket);

}  // namespace pvroce::pmd
