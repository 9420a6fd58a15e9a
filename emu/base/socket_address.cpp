#include "emu/base/socket_address.hpp"

#include <bit>

namespace pvroce {

std::optional<SocketAddress> SocketAddress::from(const sockaddr* address) {
    if (address != nullptr && address->sa_family == AF_INET) {
        const auto v4 = load<sockaddr_in>(reinterpret_cast<const u8*>(address));
        return SocketAddress{Gid::from_ipv4(bytes_of(v4.sin_addr).data()), swap_bytes(v4.sin_port)};
    }
    if (address == nullptr || address->sa_family != AF_INET6) return std::nullopt;
    const auto v6 = load<sockaddr_in6>(reinterpret_cast<const u8*>(address));
    return SocketAddress{std::bit_cast<Gid>(v6.sin6_addr), swap_bytes(v6.sin6_port), v6.sin6_scope_id};
}

sockaddr_in6 SocketAddress::to_sockaddr() const {
    if (!gid.is_ipv4()) return {AF_INET6, swap_bytes(port), 0, std::bit_cast<in6_addr>(gid), scope};
    sockaddr_in6 storage{};
    store(writable_bytes_of(storage).data(), sockaddr_in{AF_INET, swap_bytes(port), load<in_addr>(gid.ipv4()), {}});
    return storage;
}

}  // namespace pvroce
