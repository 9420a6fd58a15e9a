#include "client/memory/held_pages.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace pvroce::client {
namespace {

// A system call, because the library's own hook on close() may take a lock that a waiting thread holds.
void close_userfaultfd(int fd) {
    if (fd >= 0) syscall(SYS_close, fd);
}

int with_features(int fd, u64 features) {
    uffdio_api api{UFFD_API, features, 0};
    if (fd >= 0 && ioctl(fd, UFFDIO_API, &api) == 0) return fd;
    close_userfaultfd(fd);
    return -1;
}

// The unprivileged kind will not do: it fails the system calls of other threads that touch the range.
int open_full_userfaultfd() {
    int fd = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC));
    if (fd < 0) {
        const auto device = static_cast<int>(syscall(SYS_openat, AT_FDCWD, "/dev/userfaultfd", O_RDWR | O_CLOEXEC));
        fd = ioctl(device, USERFAULTFD_IOC_NEW, O_CLOEXEC);
        close_userfaultfd(device);
    }
    // Pages that could not be held on their way back should not leave.
    return with_features(fd, UFFD_FEATURE_PAGEFAULT_FLAG_WP | UFFD_FEATURE_WP_HUGETLBFS_SHMEM);
}

bool watch_faults(int fd, u64 start, u64 length, u64 mode) {
    uffdio_register range{{start, length}, mode, 0};
    return ioctl(fd, UFFDIO_REGISTER, &range) == 0;
}

}  // namespace

HeldPages::HeldPages(u64 start, u64 length, From from, bool is_single_threaded) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &signals_);
    if (is_single_threaded) {
        is_held_ = !has_fault_handler(start, length);
        return;
    }
    fd_ = open_full_userfaultfd();
    uffdio_writeprotect protection{{start, length}, UFFDIO_WRITEPROTECT_MODE_WP};
    is_held_ = from == From::all_access ? watch_faults(fd_, start, length, UFFDIO_REGISTER_MODE_MISSING)
                                        : watch_faults(fd_, start, length, UFFDIO_REGISTER_MODE_WP) &&
                                              ioctl(fd_, UFFDIO_WRITEPROTECT, &protection) == 0;
}

// Closing the descriptor wakes those who wait.
HeldPages::~HeldPages() {
    close_userfaultfd(fd_);
    pthread_sigmask(SIG_SETMASK, &signals_, nullptr);
}

bool HeldPages::can_hold_threads() {
    const int fd = open_full_userfaultfd();
    close_userfaultfd(fd);
    return fd >= 0;
}

// A range belongs to one userfaultfd at most. Watching for writes, with no page protected, disturbs nobody.
bool HeldPages::has_fault_handler(u64 start, u64 length) {
    const int fd = with_features(static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY)), 0);
    const bool is_taken = fd >= 0 && !watch_faults(fd, start, length, UFFDIO_REGISTER_MODE_WP) && errno == EBUSY;
    close_userfaultfd(fd);
    return is_taken;
}

}  // namespace pvroce::client
