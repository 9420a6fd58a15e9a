#include "client/direct/host.hpp"

#include <sys/syscall.h>

#include "emu/base/mapping.hpp"

namespace pvroce::client::direct {
namespace {

// Bare system calls, because the library hooks open() and close(), and those are cancellation points too.
class ProcFile {
public:
    ProcFile(const std::string& path, int flags)
        : fd{static_cast<int>(syscall(SYS_openat, AT_FDCWD, path.c_str(), flags | O_CLOEXEC))} {}
    ProcFile(const ProcFile&) = delete;
    ProcFile& operator=(const ProcFile&) = delete;
    ~ProcFile() {
        if (fd >= 0) syscall(SYS_close, fd);
    }

    const int fd;
};

}  // namespace

// The peer may have given the descriptor's number to another file, which must not even be opened.
std::shared_ptr<u8> Host::map_shared_part(pid_t peer, const abi::direct::Memory& memory) {
    // Map mode finds its moved pages by their file, so this process must not map its own a second time.
    if (peer == getpid()) return {};
    constexpr u64 most_populated = u64{64} << 20;
    const ProcFile path{"/proc/" + std::to_string(peer) + "/fd/" + std::to_string(memory.file), O_PATH};
    struct stat status{};
    if (syscall(SYS_fstat, path.fd, &status) != 0 || !S_ISREG(status.st_mode) || status.st_ino != memory.inode)
        return {};
    const ProcFile file{"/proc/thread-self/fd/" + std::to_string(path.fd), O_RDWR};
    if (!contains(0, safely_mappable_size(file.fd), memory.file_offset, memory.shared_length)) return {};
    auto mapping = Mapping::shared(file.fd, memory.file_offset, memory.shared_length);
    if (!mapping) return {};
    madvise(mapping->data(), mapping->size(), MADV_DONTDUMP);
    madvise(mapping->data(), mapping->size(), MADV_DONTFORK);
    madvise(mapping->data(), std::min(mapping->size(), most_populated), MADV_POPULATE_WRITE);
    const auto owner = std::make_shared<Mapping>(std::move(*mapping));
    return {owner, owner->data()};
}

}  // namespace pvroce::client::direct
