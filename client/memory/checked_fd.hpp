// A descriptor that the program may close behind the library's back, and then reuse for a file of its own.
#pragma once

#include "client/descriptor.hpp"

namespace pvroce::client {

// Unlike a Descriptor, it never takes the ProcessLock, which fork() holds while it waits for the ledger.
class CheckedFd {
public:
    explicit CheckedFd(Fd fd) : file_{FileId::of(fd.get())}, fd_{fd.release()} {}
    CheckedFd(const CheckedFd&) = delete;
    CheckedFd& operator=(const CheckedFd&) = delete;
    ~CheckedFd() { close(); }

    // Gives -1 once the number no longer stands for the same file.
    [[nodiscard]] int get() const { return fd_ >= 0 && FileId::of(fd_) == file_ ? fd_ : -1; }
    [[nodiscard]] FileId id() const { return file_; }

    void close() {
        if (get() >= 0) syscall(SYS_close, fd_);
        fd_ = -1;
    }

private:
    FileId file_;
    int fd_;
};

}  // namespace pvroce::client
