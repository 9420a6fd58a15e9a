#include "client/preload/kernel.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <memory>
#include <string>

#include "emu/base/bytes.hpp"
#include "emu/base/fd.hpp"

namespace pvroce::client::kernel {
namespace {

// The same query as librdmacm's. It needs no privilege, and is answered even where /dev and /sys lack the device.
dev_t ask_for_rdma_cm_number() {
    struct Query {
        nlmsghdr header{sizeof(Query), RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET_CHARDEV), NLM_F_REQUEST};
        nlattr attribute{sizeof attribute + sizeof type, RDMA_NLDEV_ATTR_CHARDEV_TYPE};
        std::array<char, 8> type{"rdma_cm"};
    };
    const Query query;
    const Fd netlink{socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA)};
    if (send(netlink.get(), &query, sizeof query, 0) < 0) return 0;
    // The kernel has answered by the time that send() returns.
    std::array<u8, 512> reply{};
    const ssize_t size = recv(netlink.get(), reply.data(), reply.size(), MSG_DONTWAIT);
    if (load<nlmsghdr>(reply.data()).nlmsg_type != query.header.nlmsg_type) return 0;
    for (ssize_t at = sizeof(nlmsghdr); at + ssize_t{sizeof(nlattr) + sizeof(u64)} <= size;) {
        const auto attribute = load<nlattr>(&reply[at]);
        // The kernel's encoding of a device number is also glibc's.
        if (attribute.nla_type == RDMA_NLDEV_ATTR_CHARDEV) return load<u64>(&reply[at + sizeof attribute]);
        if (attribute.nla_len < sizeof attribute) break;
        at += NLA_ALIGN(attribute.nla_len);
    }
    return 0;
}

using Folder = std::unique_ptr<DIR, int (*)(DIR*)>;

// By a bare system call, which our own hooks do not redirect.
Folder open_folder(const char* path) {
    Fd fd{static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC))};
    Folder folder{fd.get() < 0 ? nullptr : fdopendir(fd.get()), closedir};
    if (folder) (void)fd.release();
    return folder;
}

}  // namespace

// librdmacm also asks only once.
dev_t rdma_cm_number() {
    constexpr dev_t unknown = ~dev_t{0};
    static constinit std::atomic<dev_t> number{unknown};
    if (number == unknown) {
        const int saved = errno;
        number = ask_for_rdma_cm_number();
        errno = saved;
    }
    return number;
}

bool link_entries(const char* real_folder, const char* folder) {
    const Folder ours = open_folder(folder);
    if (!ours) return false;
    const Folder real = open_folder(real_folder);
    while (const dirent* const entry = readdir(ours.get())) {
        std::array<char, 32> target{};
        syscall(SYS_readlinkat, dirfd(ours.get()), entry->d_name, target.data(), target.size() - 1);
        if (std::string_view{target.data()}.starts_with(real_folder) &&
            (!real || syscall(SYS_faccessat, dirfd(real.get()), entry->d_name, F_OK) != 0))
            unlinkat(dirfd(ours.get()), entry->d_name, 0);
    }
    while (const dirent* const entry = real ? readdir(real.get()) : nullptr) {
        if (entry->d_name[0] == '.') continue;
        const std::string target = std::string{real_folder} + "/" + entry->d_name;
        if (symlinkat(target.c_str(), dirfd(ours.get()), entry->d_name) != 0 && errno != EEXIST) return false;
    }
    return true;
}

}  // namespace pvroce::client::kernel
