// Preloaded into a daemon to give it the socket buffers of a machine with Linux's default rmem_max and wmem_max. A
// network namespace cannot have limits of its own.
#include <dlfcn.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" int setsockopt(int socket, int level, int name, const void* value, socklen_t size) noexcept {
    static const auto next = reinterpret_cast<decltype(&setsockopt)>(dlsym(RTLD_NEXT, "setsockopt"));
    if (level == SOL_SOCKET && name == SO_RCVBUFFORCE) return errno = EPERM, -1;
    if (level != SOL_SOCKET || (name != SO_RCVBUF && name != SO_SNDBUF)) return next(socket, level, name, value, size);
    const int granted = std::min(*static_cast<const int*>(value), 212'992);
    return next(socket, level, name, &granted, sizeof granted);
}
