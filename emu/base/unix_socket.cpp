#include "emu/base/unix_socket.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

namespace pvroce {
namespace {

struct alignas(cmsghdr) ControlBuffer {
    std::array<u8, CMSG_SPACE(max_message_fds * sizeof(int))> bytes;
};

Result<sockaddr_un> unix_address(const std::string& path) {
    sockaddr_un address{};
    address.sun_family = AF_UNIX;
    if (path.size() >= sizeof address.sun_path) {
        return Failure{Error{Cause::bad_argument, ENAMETOOLONG,
                             "the socket path " + path + " is too long: set PVROCE_RUNTIME_DIR to a shorter one"}};
    }
    path.copy(address.sun_path, path.size());
    return address;
}

ucred peer_of(const Fd& socket) {
    ucred peer{0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
    socklen_t size = sizeof peer;
    getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer;
}

Fd open_spare() { return Fd{::open("/dev/null", O_RDONLY | O_CLOEXEC)}; }

}  // namespace

UnixListener::UnixListener(Fd fd, std::string path)
    : fd_{std::move(fd)}, spare_{open_spare()}, path_{std::move(path)} {}

Result<UnixListener> UnixListener::open(const std::string& path, int type) {
    PVROCE_LET(address, unix_address(path));
    PVROCE_LET(fd, Fd::adopt(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket"));
    unlink(path.c_str());
    if (bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
        chmod(path.c_str(), S_IRUSR | S_IWUSR) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
        return system_failure("cannot listen on " + path);
    }
    return UnixListener{std::move(fd), path};
}

UnixListener::~UnixListener() {
    if (fd_) unlink(path_.c_str());
}

Fd UnixListener::accept() {
    Fd connection{accept4(fd_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)};
    if (!connection && errno == EMFILE) {
        // No descriptor is left. The spare one is given up to accept the caller and close its connection, or it would
        // wait for ever and keep the socket readable.
        spare_ = {};
        close(accept4(fd_.get(), nullptr, nullptr, SOCK_CLOEXEC));
        spare_ = open_spare();
    }
    const uid_t user = peer_of(connection).uid;
    return user == geteuid() || user == 0 ? std::move(connection) : Fd{};
}

pid_t peer_pid(const Fd& socket) { return peer_of(socket).pid; }

uid_t peer_user(const Fd& socket) { return peer_of(socket).uid; }

Result<Fd> connect_unix(const std::string& path, int type) {
    PVROCE_LET(address, unix_address(path));
    PVROCE_LET(fd, Fd::adopt(socket(AF_UNIX, type | SOCK_CLOEXEC, 0), "socket"));
    if (TEMP_FAILURE_RETRY(connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address)) != 0) {
        return system_failure("cannot connect to " + path);
    }
    return std::move(fd);
}

bool has_hung_up(const Fd& socket) {
    pollfd state{socket.get(), POLLRDHUP, 0};
    return poll(&state, 1, 0) > 0;
}

bool send_message(int socket, ConstBytes message, std::span<const int> fds) {
    if (fds.size() > max_message_fds) return false;
    iovec data{const_cast<u8*>(message.data()), message.size()};
    msghdr header{};
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    ControlBuffer control{};
    if (!fds.empty()) {
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(fds.size_bytes());
        cmsghdr* const rights = CMSG_FIRSTHDR(&header);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(fds.size_bytes());
        std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL)) == static_cast<ssize_t>(message.size());
}

ssize_t receive_message(int socket, Bytes buffer, std::vector<Fd>& fds) {
    iovec data{buffer.data(), buffer.size()};
    ControlBuffer control;
    msghdr header{};
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = &control;
    header.msg_controllen = sizeof control;
    const ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &header, MSG_CMSG_CLOEXEC));
    if (received < 0) return received;
    for (cmsghdr* part = CMSG_FIRSTHDR(&header); part != nullptr; part = CMSG_NXTHDR(&header, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
        for (std::size_t at = 0; at < part->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
            fds.emplace_back(load<int>(CMSG_DATA(part) + at));
        }
    }
    return received;
}

}  // namespace pvroce
