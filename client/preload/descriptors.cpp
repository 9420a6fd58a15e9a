// The libc calls that write to and close descriptors. Those that are not the library's pass straight through.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "client/entry.hpp"
#include "client/preload/rdma_cm.hpp"

namespace pvroce::client {
namespace {

auto next_write() { return PVROCE_NEXT(write); }
auto next_close() { return PVROCE_NEXT(close); }
auto next_dup2() { return PVROCE_NEXT(dup2); }
auto next_dup3() { return PVROCE_NEXT(dup3); }
auto next_close_range() { return PVROCE_NEXT(close_range); }
auto next_closefrom() { return PVROCE_NEXT(closefrom); }

// Looking these up later could happen in a signal handler, where dlsym() is not safe.
[[gnu::constructor]] void find_calls_early() {
    next_write();
    next_close();
    next_dup2();
    next_dup3();
    next_close_range();
    next_closefrom();
}

// A duplicate closes what had its number, unless the call fails or changes nothing.
void before_duplicating(int from, int to) {
    if (from != to && rdma_cm::may_own(to) && fcntl(from, F_GETFD) >= 0) rdma_cm::forget(to, to);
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
    rdma_cm::forget(fd, fd);
    return next_close()(fd);
}

PVROCE_EXPORT int hook_dup2(int from, int to) asm("dup2");
int hook_dup2(int from, int to) {
    before_duplicating(from, to);
    return next_dup2()(from, to);
}

PVROCE_EXPORT int hook_dup3(int from, int to, int flags) asm("dup3");
int hook_dup3(int from, int to, int flags) {
    if ((flags & ~O_CLOEXEC) == 0) before_duplicating(from, to);
    return next_dup3()(from, to, flags);
}

// With a flag, it closes nothing yet, or only this thread's copies.
PVROCE_EXPORT int hook_close_range(unsigned first, unsigned last, int flags) asm("close_range");
int hook_close_range(unsigned first, unsigned last, int flags) {
    if (flags == 0) rdma_cm::forget(first, last);
    return next_close_range()(first, last, flags);
}

PVROCE_EXPORT void hook_closefrom(int first) asm("closefrom");
void hook_closefrom(int first) {
    rdma_cm::forget(std::max(first, 0), UINT_MAX);
    next_closefrom()(first);
}

}  // namespace pvroce::client
