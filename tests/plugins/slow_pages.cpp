#include "tests/plugins/slow_pages.hpp"

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <span>

namespace slow_pages {
namespace {

bool copy_word(long call, pid_t pid, std::size_t offset, std::uint64_t& word) {
    const iovec local{&word, sizeof word};
    const iovec remote{std::bit_cast<void*>(gate_address + offset), sizeof word};
    return syscall(call, pid, &local, 1, &remote, 1, 0) > 0;
}

// The wait also ends if the client does, as a real fault would.
void wait_at_gate(pid_t pid, std::span<const iovec> ranges) {
    const auto is_slow = [](const iovec& range) {
        return std::bit_cast<std::uintptr_t>(range.iov_base) - start < size;
    };
    if (std::ranges::none_of(ranges, is_slow)) return;
    for (std::uint64_t word = 0; copy_word(SYS_process_vm_readv, pid, offsetof(Gate, is_closed), word) && word != 0;) {
        copy_word(SYS_process_vm_writev, pid, offsetof(Gate, has_waiter), word);
        usleep(20'000);
    }
}

}  // namespace
}  // namespace slow_pages

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" ssize_t process_vm_readv(pid_t pid, const iovec* local, unsigned long local_count, const iovec* remote,
                                    unsigned long remote_count, unsigned long flags) noexcept {
    slow_pages::wait_at_gate(pid, {remote, remote_count});
    return syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
}

extern "C" ssize_t process_vm_writev(pid_t pid, const iovec* local, unsigned long local_count, const iovec* remote,
                                     unsigned long remote_count, unsigned long flags) noexcept {
    slow_pages::wait_at_gate(pid, {remote, remote_count});
    return syscall(SYS_process_vm_writev, pid, local, local_count, remote, remote_count, flags);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
