// The libc calls that write to and close descriptors. Those that are not the library's pass straight through.
#include <unistd.h>

#include "client/entry.hpp"
#include "client/preload/rdma_cm.hpp"

namespace pvroce::client {
namespace {

auto next_write() { return PVROCE_NEXT(write); }
auto next_close() { return PVROCE_NEXT(close); }

// Looking these up later could happen in a signal handler, where dlsym() is not safe.
[[gnu::constructor]] void find_calls_early() {
    next_write();
    next_close();
}

}  // namespace

PVROCE_EXPORT ssize_t hook_write(int fd, const void* data, std::size_t size) asm("write");
ssize_t hook_write(int fd, const void* data, std::size_t size) {
    ssize_t result = 0;
    return rdma_cm::may_own(fd) && rdma_cm::write_command(fd, data, size, result) ? result
                                                                                  : next_write()(fd, data, size);
}

PVROCE_EXPORT int hook_close(int fd) asm("close");
int hook_close(int fd) {
    rdma_cm::forget(fd);
    return next_close()(fd);
}

}  // namespace pvroce::client
