// Copies to and from a host program's private memory, by system call.
#pragma once

#include <sys/uio.h>

#include "emu/base/bytes.hpp"
#include "emu/base/fd.hpp"
#include "emu/base/spin_lock.hpp"

namespace pvroce::mem {

enum class Direction : u8 { from_client, to_client };

class ProcessMemory {
public:
    // `guard` is a page at a random address that only this image of the process maps, and that starts with `token`.
    // `memory_file` is the client's /proc/self/mem, the slower way for when the kernel refuses process_vm_readv().
    ProcessMemory(pid_t pid, u64 guard, u64 token, Fd memory_file);

    [[nodiscard]] bool reachable() const { return pid_ != 0 || memory_file_; }

    // The first entry of both lists is spare. The others cover `size` bytes, and no local one spans two remote ones.
    [[nodiscard]] bool transfer(Direction direction, std::span<iovec> local, std::span<iovec> remote, u64 size) const;

    // Held across an atomic operation's read and write.
    SpinLock& atomic_lock() const { return atomic_lock_; }

private:
    [[nodiscard]] bool transfer_by_file(Direction direction, std::span<const iovec> local,
                                        std::span<const iovec> remote) const;

    pid_t pid_;
    u64 guard_;
    Fd memory_file_;
    mutable SpinLock atomic_lock_;
};

inline iovec remote_range(u64 address, u64 length) {
    return {reinterpret_cast<void*>(address), length};  // NOLINT(performance-no-int-to-ptr): never dereferenced here.
}

}  // namespace pvroce::mem
