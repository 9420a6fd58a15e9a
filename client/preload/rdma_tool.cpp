// iproute2's `rdma` asks the kernel by netlink, through libmnl. In that program alone, the daemon answers the questions
// about our device, and the kernel the rest. libibverbs asks the same questions, and must hear only of real devices.
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>

#include <deque>
#include <map>

#include "client/entry.hpp"
#include "client/link.hpp"
#include "client/preload/imports.hpp"

namespace pvroce::client {
namespace {

struct NetlinkSocket {
    // If the kernel has no RDMA modules, a socket of another protocol stands in, and nothing is sent to it.
    bool reaches_kernel = false;
    std::deque<std::vector<u8>> answers;
};

// By libmnl's handle. `rdma` has one thread.
std::map<const void*, NetlinkSocket>& netlink_sockets() {
    static auto* const all = new std::map<const void*, NetlinkSocket>;
    return *all;
}

void* open_netlink(int protocol) {
    const auto open = PVROCE_NEXT_AS(void* (*)(int), "mnl_socket_open");
    void* const real = open(protocol);
    void* const socket = real == nullptr && protocol == NETLINK_RDMA ? open(NETLINK_ROUTE) : real;
    // An earlier socket may have had the same address.
    netlink_sockets().erase(socket);
    if (protocol == NETLINK_RDMA) netlink_sockets()[socket] = {real != nullptr};
    return socket;
}

ssize_t send_netlink(const void* handle, const void* request, std::size_t size) {
    const auto send = PVROCE_NEXT_AS(decltype(&send_netlink), "mnl_socket_sendto");
    const auto found = netlink_sockets().find(handle);
    if (found == netlink_sockets().end()) return send(handle, request, size);
    NetlinkSocket& socket = found->second;
    Extras extras{{static_cast<const u8*>(request), size}};
    const auto is_complete = Link{}.call(abi::host::AskNetlink{socket.reaches_kernel ? 1U : 0U}, &extras);
    if (!is_complete || extras.reply_fds.empty())
        return socket.reaches_kernel ? send(handle, request, size) : minus_one(ENODEV);
    const int file = extras.reply_fds[0].get();
    nlmsghdr header{};
    for (off_t at = 0; pread(file, &header, sizeof header, at) > 0; at += NLMSG_ALIGN(header.nlmsg_len)) {
        std::vector<u8>& answer = socket.answers.emplace_back(header.nlmsg_len);
        if (pread(file, answer.data(), answer.size(), at) < static_cast<ssize_t>(sizeof header)) return minus_one(EIO);
    }
    return *is_complete != 0 ? static_cast<ssize_t>(size) : send(handle, request, size);
}

ssize_t receive_netlink(const void* handle, void* buffer, std::size_t room) {
    const auto found = netlink_sockets().find(handle);
    if (found == netlink_sockets().end() || found->second.answers.empty())
        return PVROCE_NEXT_AS(decltype(&receive_netlink), "mnl_socket_recvfrom")(handle, buffer, room);
    const std::vector<u8> answer = std::move(found->second.answers.front());
    found->second.answers.pop_front();
    if (answer.size() > room) return minus_one(ENOSPC);
    std::ranges::copy(answer, static_cast<u8*>(buffer));
    return static_cast<ssize_t>(answer.size());
}

void* redirect_libmnl(const Import& import) {
    const std::string_view name = import.name;
    return name == "mnl_socket_open"       ? reinterpret_cast<void*>(open_netlink)
           : name == "mnl_socket_sendto"   ? reinterpret_cast<void*>(send_netlink)
           : name == "mnl_socket_recvfrom" ? reinterpret_cast<void*>(receive_netlink)
                                           : nullptr;
}

[[gnu::constructor]] void serve_rdma_tool() {
    if (std::string_view{program_invocation_short_name} == "rdma") redirect_imports(redirect_libmnl);
}

}  // namespace
}  // namespace pvroce::client
