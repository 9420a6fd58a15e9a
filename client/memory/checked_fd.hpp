// A descriptor that the program may close behind the library's back, and then reuse for a file of its own.
#pragma once

#include <sys/stat.h>
#include <sys/syscall.h>

#include "emu/base/fd.hpp"

namespace pvroce::client {

class CheckedFd {
public:
    explicit CheckedFd(Fd fd) : fd_{fstat(fd.get(), &identity_) == 0 ? fd.release() : -1} {}
    CheckedFd(const CheckedFd&) = delete;
    CheckedFd& operator=(const CheckedFd&) = delete;
    ~CheckedFd() { close(); }

    // Gives -1 once the number no longer stands for the same file.
    [[nodiscard]] int get() const {
        struct stat now{};
        return fd_ >= 0 && fstat(fd_, &now) == 0 && is_file(now.st_dev, now.st_ino) ? fd_ : -1;
    }

    // A system call, because the hook on close() takes a lock that fork() holds while it waits for the ledger's.
    void close() {
        if (get() >= 0) syscall(SYS_close, fd_);
        fd_ = -1;
    }

    [[nodiscard]] ino_t inode() const { return identity_.st_ino; }
    [[nodiscard]] bool is_file(dev_t device, ino_t inode) const {
        return device == identity_.st_dev && inode == identity_.st_ino;
    }

private:
    struct stat identity_{};
    int fd_;
};

}  // namespace pvroce::client
