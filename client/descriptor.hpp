// A descriptor that the library keeps. The program may close it at any time, by calls that no hook sees, and give its
// number to a file of its own. So each use first asks the kernel whether the number still stands for the same file.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <map>

#include "client/forks.hpp"
#include "emu/base/fd.hpp"

namespace pvroce::client {

struct FileId {
    dev_t device = 0;
    ino_t inode = 0;

    // Zeros if `fd` is not open. A bare system call, because the library hooks fstat().
    static FileId of(int fd) {
        struct stat status{};
        return syscall(SYS_fstat, fd, &status) == 0 ? FileId{status.st_dev, status.st_ino} : FileId{};
    }

    bool operator==(const FileId&) const = default;
};

class Descriptor {
public:
    Descriptor() = default;
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() { close(); }

    // Gives the number.
    int adopt(Fd fd) {
        const int number = fd.release();
        file_ = FileId::of(number);
        const ProcessLock lock;
        // A number can come to the library twice only if the program closed it in between.
        if (Descriptor* const former = std::exchange(holders()[number], this)) former->number_ = -1;
        return number_ = number;
    }

    // All eventfds share one inode, so ours are told apart by their F_SETSIG value, which an eventfd never uses.
    void adopt_eventfd(Fd fd) {
        marked_ = fcntl(fd.get(), F_SETSIG, mark) == 0;
        adopt(std::move(fd));
    }

    // Gives -1 if it has been closed. It costs one system call, and is no cancellation point.
    [[nodiscard]] int get() const {
        const int number = number_;
        return number >= 0 && (marked_ ? fcntl(number, F_GETSIG) == mark : is_open_as(number)) ? number : -1;
    }

    // Whether `fd` is this descriptor, or a duplicate of it.
    [[nodiscard]] bool is_open_as(int fd) const { return FileId::of(fd) == file_; }

    void close() {
        if (number_ < 0) return;
        const ProcessLock lock;
        if (const int number = get(); number >= 0) syscall(SYS_close, number);
        holders().erase(number_.exchange(-1));
    }

private:
    // libc keeps this signal for itself, so no program asks a file for it.
    static constexpr int mark = 32;

    // Never destroyed, because other threads may still be running when the program exits.
    static std::map<int, Descriptor*>& holders() {
        static auto* const all = new std::map<int, Descriptor*>;
        return *all;
    }

    std::atomic<int> number_{-1};
    FileId file_;
    bool marked_ = false;
};

}  // namespace pvroce::client
