#include "emu/mem/process_memory.hpp"

#include <linux/magic.h>
#include <sys/vfs.h>

namespace pvroce::mem {

ProcessMemory::ProcessMemory(pid_t pid, u64 guard, u64 token, Fd memory_file)
    : pid_{pid}, guard_{guard}, memory_file_{std::move(memory_file)} {
    u64 found = 0;
    const iovec local{&found, sizeof found};
    const iovec remote = remote_range(guard, sizeof found);
    if (pid > 0 && process_vm_readv(pid, &local, 1, &remote, 1, 0) == sizeof found && found == token) {
        memory_file_ = {};
        return;
    }
    pid_ = 0;
    // Any other file could block a poll core.
    struct statfs system{};
    if (fstatfs(memory_file_.get(), &system) != 0 || system.f_type != PROC_SUPER_MAGIC ||
        preadv(memory_file_.get(), &local, 1, static_cast<off_t>(guard)) != sizeof found || found != token) {
        memory_file_ = {};
    }
}

bool ProcessMemory::transfer(Direction direction, std::span<iovec> local, std::span<iovec> remote, u64 size) const {
    if (pid_ == 0) return transfer_by_file(direction, local.subspan(1), remote.subspan(1));
    // A pid outlives an exec and can be reused. The kernel stops at the first bad address, so starting with the
    // guard keeps the rest from reaching another program.
    u8 scratch = 0;
    local[0] = {&scratch, 1};
    remote[0] = remote_range(guard_ + sizeof(u64), 1);
    const auto call = direction == Direction::to_client ? process_vm_writev : process_vm_readv;
    return call(pid_, local.data(), local.size(), remote.data(), remote.size(), 0) == static_cast<ssize_t>(size + 1);
}

bool ProcessMemory::transfer_by_file(Direction direction, std::span<const iovec> local,
                                     std::span<const iovec> remote) const {
    const auto call = direction == Direction::to_client ? pwritev : preadv;
    for (const iovec& range : remote) {
        int count = 0;
        for (std::size_t covered = 0; covered < range.iov_len; ++count) covered += local[count].iov_len;
        const ssize_t done = call(memory_file_.get(), local.data(), count, reinterpret_cast<off_t>(range.iov_base));
        if (done != static_cast<ssize_t>(range.iov_len)) return false;
        local = local.subspan(count);
    }
    return true;
}

}  // namespace pvroce::mem
