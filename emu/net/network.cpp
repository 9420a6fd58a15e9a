#include "emu/net/network.hpp"

#include <linux/rtnetlink.h>
#include <net/if.h>
#include <netlink/attr.h>
#include <netlink/msg.h>
#include <netlink/route/link.h>
#include <netlink/route/link/vlan.h>

#include "emu/base/fail.hpp"
#include "emu/base/socket_address.hpp"

namespace pvroce::net {
namespace {

// IF_OPER_TESTING and IF_OPER_DORMANT. Their header clashes with <net/if.h>.
constexpr u8 oper_testing = 4;
constexpr u8 oper_dormant = 5;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

ConstBytes ip_bytes(const Gid& address) { return address.is_ipv4() ? ConstBytes{address.ipv4(), 4} : address.bytes; }

u8 family_of(const Gid& address) { return address.is_ipv4() ? AF_INET : AF_INET6; }

struct Attribute {
    int type;
    ConstBytes value;
};

// Gives the kernel's one answer, or null if that is an error.
template <class Header>
Owned<nlmsghdr> ask(nl_sock* socket, int type, Header header, std::initializer_list<Attribute> attributes) {
    const Owned<nl_msg> request{nlmsg_alloc_simple(type, 0), nlmsg_free};
    nlmsg_append(request.get(), &header, sizeof header, NLMSG_ALIGNTO);
    for (const auto& [name, value] : attributes)
        nla_put(request.get(), name, static_cast<int>(value.size()), value.data());
    sockaddr_nl sender{};
    u8* bytes = nullptr;
    const bool answered = nl_send_auto(socket, request.get()) >= 0 && nl_recv(socket, &sender, &bytes, nullptr) > 0;
    Owned<nlmsghdr> answer{reinterpret_cast<nlmsghdr*>(bytes), [](nlmsghdr* memory) { std::free(memory); }};
    if (!answered || answer->nlmsg_type == NLMSG_ERROR) answer.reset();
    return answer;
}

ConstBytes attribute_of(nlmsghdr* message, int header_size, int type) {
    const nlattr* const found = nlmsg_find_attr(message, header_size, type);
    return found != nullptr
               ? ConstBytes{static_cast<const u8*>(nla_data(found)), static_cast<std::size_t>(nla_len(found))}
               : ConstBytes{};
}

// An empty datagram to the discard port needs no privilege, unlike a request for resolution.
void prod(u32 interface, const Gid& neighbour) {
    constexpr u16 discard_port = 9;
    const sockaddr_in6 address = SocketAddress{neighbour, discard_port, interface}.to_sockaddr();
    const Fd sender{socket(address.sin6_family, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
    setsockopt(sender.get(), SOL_SOCKET, SO_BINDTOIFINDEX, &interface, sizeof interface);
    sendto(sender.get(), "", 0, 0, reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

}  // namespace

Result<Network> Network::open() {
    Socket socket{nl_socket_alloc(), nl_socket_free};
    if (const int status = nl_connect(socket.get(), NETLINK_ROUTE); status < 0)
        return fail(Cause::system_error, "netlink: {}", nl_geterror(status));
    nl_socket_disable_auto_ack(socket.get());
    return Network{std::move(socket)};
}

bool Network::has_carrier(u32 interface) const {
    // Newer kernels bring the interface's state up to date when they are asked for it by netlink.
    rtnl_link* found = nullptr;
    if (rtnl_link_get_kernel(socket_.get(), static_cast<int>(interface), nullptr, &found) < 0) return false;
    const Owned<rtnl_link> link{found, rtnl_link_put};
    // A dormant interface has a carrier, but waits to be authenticated.
    const u8 state = rtnl_link_get_operstate(found);
    return (rtnl_link_get_flags(found) & IFF_UP) != 0 && rtnl_link_get_carrier(found) != 0 && state != oper_dormant &&
           state != oper_testing;
}

std::map<u32, u16> Network::vlans_on(u32 interface) const {
    nl_cache* links = nullptr;
    if (rtnl_link_alloc_cache(socket_.get(), AF_UNSPEC, &links) < 0) return {};
    const Owned<nl_cache> owner{links, nl_cache_free};
    std::map<u32, u16> vlans;
    for (nl_object* entry = nl_cache_get_first(links); entry != nullptr; entry = nl_cache_get_next(entry)) {
        auto* const link = reinterpret_cast<rtnl_link*>(entry);
        if (rtnl_link_is_vlan(link) != 0 && rtnl_link_get_link(link) == static_cast<int>(interface))
            vlans[rtnl_link_get_ifindex(link)] = static_cast<u16>(rtnl_link_vlan_get_id(link));
    }
    return vlans;
}

std::optional<Gid> Network::next_hop(u32 interface, const Gid& source, const Gid& dest) const {
    const auto bits = static_cast<u8>(8 * ip_bytes(dest).size());
    const auto route = ask(socket_.get(), RTM_GETROUTE, rtmsg{family_of(dest), bits, bits},
                           {{RTA_DST, ip_bytes(dest)}, {RTA_SRC, ip_bytes(source)}, {RTA_OIF, bytes_of(interface)}});
    if (!route || static_cast<const rtmsg*>(nlmsg_data(route.get()))->rtm_type != RTN_UNICAST ||
        !std::ranges::equal(attribute_of(route.get(), sizeof(rtmsg), RTA_OIF), bytes_of(interface))) {
        return std::nullopt;
    }
    const ConstBytes router = attribute_of(route.get(), sizeof(rtmsg), RTA_GATEWAY);
    return router.empty()                 ? dest
           : router.size() == sizeof(Gid) ? load<Gid>(router.data())
                                          : Gid::from_ipv4(router.data());
}

std::optional<Mac> Network::neighbour(u32 interface, const Gid& address) const {
    const auto entry = ask(socket_.get(), RTM_GETNEIGH,
                           ndmsg{.ndm_family = family_of(address), .ndm_ifindex = static_cast<int>(interface)},
                           {{NDA_DST, ip_bytes(address)}});
    const u16 state = entry ? static_cast<const ndmsg*>(nlmsg_data(entry.get()))->ndm_state : NUD_NONE;
    // The kernel does not see RoCE traffic, and so would never check a stale entry.
    if (state == NUD_NONE || (state & (NUD_FAILED | NUD_STALE)) != 0) prod(interface, address);
    const ConstBytes mac = entry ? attribute_of(entry.get(), sizeof(ndmsg), NDA_LLADDR) : ConstBytes{};
    return mac.size() == sizeof(Mac) ? std::optional{load<Mac>(mac.data())} : std::nullopt;
}

}  // namespace pvroce::net
