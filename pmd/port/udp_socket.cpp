#include "pmd/port/udp_socket.hpp"

#include <linux/errqueue.h>
#include <linux/filter.h>
#include <netinet/ip_icmp.h>
#include <netinet/udp.h>

#include "pmd/port/socket_port.hpp"

namespace pvroce::pmd {
namespace {

// IPV6_FLOWINFO, whose header clashes with <netinet/in.h>.
constexpr int ipv6_flow_info = 11;

// An IPv6 socket carries IPv4 too, and takes the options of both.
Result<Fd> open_socket(bool is_ipv6) {
    constexpr int on = 1;
    constexpr int off = 0;
    Fd made{socket(is_ipv6 ? AF_INET6 : AF_INET, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
    // Only with this, and unconnected, does a socket send IPv4 ids that can be known: each datagram's count from 0.
    bool is_ready = made && set_option(made, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    for (const int option : {IP_PKTINFO, IP_RECVTOS, IP_RECVTTL, IP_RECVERR})
        is_ready = is_ready && set_option(made, IPPROTO_IP, option, on);
    // The switch has already given a group's local members their copies, and each group has a socket of its own.
    for (const int option : {IP_MULTICAST_LOOP, IP_MULTICAST_ALL})
        is_ready = is_ready && set_option(made, IPPROTO_IP, option, off);
    if (is_ready && is_ipv6) {
        is_ready = set_option(made, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
        for (const int option : {IPV6_RECVPKTINFO, IPV6_RECVTCLASS, IPV6_RECVHOPLIMIT, IPV6_RECVERR, ipv6_flow_info})
            is_ready = is_ready && set_option(made, IPPROTO_IPV6, option, on);
        for (const int option : {IPV6_V6ONLY, IPV6_MULTICAST_LOOP, IPV6_MULTICAST_ALL})
            is_ready = is_ready && set_option(made, IPPROTO_IPV6, option, off);
        // Cards and Soft-RoCE send no UDP checksum.
        is_ready = is_ready && set_option(made, IPPROTO_UDP, UDP_NO_CHECK6_RX, on);
    }
    if (!is_ready) return system_failure("a socket for --udp");
    // Without this, it is only slower.
    set_option(made, IPPROTO_UDP, UDP_GRO, on);
    return made;
}

bool bind_to(const Fd& socket, const Gid& address, u32 interface = 0) {
    const sockaddr_in6 own = SocketAddress{address, wire::roce_port, interface}.to_sockaddr();
    return bind(socket.get(), reinterpret_cast<const sockaddr*>(&own), sizeof own) == 0;
}

// All of one daemon's packets have the same ports, so the kernel's own hash would give them to one socket.
bool deal_by_qp_number(const Fd& socket, u32 count) {
    auto program = std::to_array<sock_filter>({
        {BPF_LD | BPF_W | BPF_ABS, 0, 0, 4},
        {BPF_ALU | BPF_AND | BPF_K, 0, 0, mask_24_bits},
        {BPF_ALU | BPF_MOD | BPF_K, 0, 0, count},
        {BPF_RET | BPF_A, 0, 0, 0},
    });
    return set_option(socket, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, sock_fprog{program.size(), program.data()});
}

template <class Value>
void append_control(msghdr& message, int level, int type, const Value& value) {
    u8* const end = static_cast<u8*>(message.msg_control) + message.msg_controllen;
    store(end, cmsghdr{CMSG_LEN(sizeof value), level, type});
    store(end + CMSG_LEN(0), value);
    message.msg_controllen += CMSG_SPACE(sizeof value);
}

template <class Visit>
void each_control(msghdr message, Visit visit) {
    for (cmsghdr* each = CMSG_FIRSTHDR(&message); each != nullptr; each = CMSG_NXTHDR(&message, each))
        visit(each->cmsg_level, each->cmsg_type, CMSG_DATA(each));
}

SocketAddress peer_of(const msghdr& message) {
    return SocketAddress::from(static_cast<const sockaddr*>(message.msg_name)).value_or(SocketAddress{});
}

}  // namespace

Failure failure_to_bind_roce_port() {
    if (errno != EADDRINUSE) return system_failure("UDP port 4791");
    return fail(Cause::object_in_use,
                "UDP port 4791 is taken, so Soft-RoCE or another pvroced is active here: `ss -ulpn sport = 4791` shows "
                "which. Stop it, as with `rdma link delete rxe0` and `modprobe -r rdma_rxe`, or share that daemon by "
                "its PVROCE_RUNTIME_DIR");
}

Result<std::vector<Fd>> open_udp_sockets(const std::optional<Gid>& address, u32 count) {
    const bool has_ipv6 = static_cast<bool>(Fd{socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0)});
    const Gid own = address.value_or(has_ipv6 ? Gid{} : Gid::from_ipv4(std::array<u8, 4>{}.data()));
    std::vector<Fd> sockets;
    while (sockets.size() < count) {
        PVROCE_LET(made, open_socket(!own.is_ipv4()));
        // The first socket offers to share the port only once it has it. Otherwise it would join the sockets of another
        // daemon of the same user in silence, and each would get some of the other's packets.
        const auto share = [&made] { return set_option(made, SOL_SOCKET, SO_REUSEPORT, 1); };
        if (!(sockets.empty() ? bind_to(made, own) && share() : share() && bind_to(made, own)))
            return failure_to_bind_roce_port();
        sockets.push_back(std::move(made));
    }
    if (count > 1 && !deal_by_qp_number(sockets[0], count)) return system_failure("the sockets of --udp");
    return sockets;
}

Result<Fd> open_group_socket(const Gid& group, std::span<const u32> interfaces) {
    PVROCE_LET(made, open_socket(!group.is_ipv4()));
    const std::string what = "joining " + group.text();
    // A group whose scope is a link or less can be bound on one interface only.
    constexpr u8 link_scope = 2;
    const bool is_scoped = !group.is_ipv4() && (group.bytes[1] & 15) <= link_scope && !interfaces.empty();
    if (!set_option(made, SOL_SOCKET, SO_REUSEPORT, 1) || !bind_to(made, group, is_scoped ? interfaces[0] : 0))
        return system_failure(what);
    group_req request{};
    store(writable_bytes_of(request.gr_group).data(), SocketAddress{group}.to_sockaddr());
    bool has_joined = interfaces.empty();
    for (const u32 interface : interfaces) {
        request.gr_interface = interface;
        has_joined |=
            set_option(made, group.is_ipv4() ? int{IPPROTO_IP} : int{IPPROTO_IPV6}, MCAST_JOIN_GROUP, request);
    }
    if (!has_joined) return system_failure(what);
    return std::move(made);
}

void Envelope::address(msghdr& message, const u8* frame, u32 interface, u32 segment_size) {
    const wire::FrameLayout layout{frame};
    const u8* const ip = frame + layout.ip;
    peer = SocketAddress{layout.dest(frame), wire::roce_port, interface}.to_sockaddr();
    lend_to(message);
    message.msg_controllen = 0;
    if (layout.is_ipv4) {
        append_control(message, IPPROTO_IP, IP_PKTINFO,
                       in_pktinfo{static_cast<int>(interface), load<in_addr>(ip + 12), {}});
        append_control(message, IPPROTO_IP, IP_TOS, int{ip[1]});
        append_control(message, IPPROTO_IP, IP_TTL, int{ip[8]});
    } else {
        append_control(message, IPPROTO_IPV6, IPV6_PKTINFO, in6_pktinfo{load<in6_addr>(ip + 8), interface});
        append_control(message, IPPROTO_IPV6, IPV6_TCLASS, load_big<u16>(ip) >> 4 & 0xff);
        append_control(message, IPPROTO_IPV6, IPV6_HOPLIMIT, int{ip[7]});
    }
    if (segment_size != 0) append_control(message, IPPROTO_UDP, UDP_SEGMENT, static_cast<u16>(segment_size));
}

Arrival::Arrival(const msghdr& message) {
    const SocketAddress peer = peer_of(message);
    route.source = peer.gid;
    route.source_port = peer.port;
    each_control(message, [this](int level, int type, const u8* data) {
        if (level == IPPROTO_IP) {
            if (type == IP_PKTINFO) route.dest = Gid::from_ipv4(data + offsetof(in_pktinfo, ipi_addr));
            if (type == IP_TOS) route.traffic_class = *data;
            if (type == IP_TTL) route.hop_limit = static_cast<u8>(load<int>(data));
        } else if (level == IPPROTO_IPV6) {
            if (type == IPV6_PKTINFO) route.dest = load<Gid>(data);
            if (type == IPV6_TCLASS) route.traffic_class = static_cast<u8>(load<int>(data));
            if (type == IPV6_HOPLIMIT) route.hop_limit = static_cast<u8>(load<int>(data));
            if (type == ipv6_flow_info) route.flow_label = load_big<u32>(data);
        } else if (level == IPPROTO_UDP && type == UDP_GRO) {
            segment_size = load<u32>(data);
        }
    });
}

std::optional<SocketError> read_socket_error(int socket) {
    Envelope envelope{};
    msghdr message{};
    envelope.lend_to(message);
    if (recvmsg(socket, &message, MSG_ERRQUEUE) < 0) return std::nullopt;
    sock_extended_err error{};
    each_control(message, [&error](int level, int type, const u8* data) {
        if ((level == IPPROTO_IP && type == IP_RECVERR) || (level == IPPROTO_IPV6 && type == IPV6_RECVERR))
            error = load<sock_extended_err>(data);
    });
    const bool is_prohibited = error.ee_origin == SO_EE_ORIGIN_ICMP6
                                   ? error.ee_errno == EACCES
                                   : error.ee_origin == SO_EE_ORIGIN_ICMP && error.ee_type == ICMP_DEST_UNREACH &&
                                         (error.ee_code == ICMP_NET_ANO || error.ee_code == ICMP_HOST_ANO ||
                                          error.ee_code == ICMP_PKT_FILTERED);
    return SocketError{peer_of(message).gid, static_cast<int>(error.ee_errno), error.ee_info, is_prohibited};
}

}  // namespace pvroce::pmd
