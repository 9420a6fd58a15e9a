#include "client/memory/proc_reader.hpp"

#include <fcntl.h>
#include <sys/syscall.h>

#include <cstring>

#include "client/memory/checked_fd.hpp"

namespace pvroce::client {
namespace {

// Those under /proc/self are empty once the main thread has exited.
constexpr std::array thread_paths{"/proc/thread-self/maps", "/proc/thread-self/smaps", "/proc/thread-self/status"};
// But those of any other thread stop working when it exits, even if they are open.
constexpr std::array process_paths{"/proc/self/maps", "/proc/self/smaps", "/proc/self/status"};

// System calls, because the library's own hooks on libc's take locks.
int open_proc_file(const char* path) {
    return static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC));
}

struct SpareProcFiles {
    pid_t process = getpid();
    std::array<std::optional<CheckedFd>, process_paths.size()> files;
};
constinit SpareProcFiles* spare_proc_files = nullptr;

int spare_for(ProcFile file) {
    if (spare_proc_files == nullptr || spare_proc_files->process != getpid()) return -1;
    return spare_proc_files->files[raw(file)]->get();
}

}  // namespace

ProcReader::ProcReader(ProcFile file, std::size_t chunk)
    : own_fd_{open_proc_file(thread_paths[raw(file)])}, fd_{own_fd_ >= 0 ? own_fd_ : spare_for(file)}, chunk_{chunk} {}

ProcReader::~ProcReader() {
    if (own_fd_ >= 0) syscall(SYS_close, own_fd_);
}

std::optional<std::string_view> ProcReader::next_line() {
    for (;;) {
        const std::size_t end = unread_.find('\n');
        if (end == std::string_view::npos && unread_.size() < capacity) {
            if (!read_more()) return std::nullopt;
            continue;
        }
        const std::string_view line = unread_.substr(0, end);
        unread_.remove_prefix(std::min(line.size() + 1, unread_.size()));
        if (!std::exchange(is_in_long_line_, end == std::string_view::npos)) return line;
    }
}

bool ProcReader::read_more() {
    const std::size_t kept = unread_.size();
    if (kept != 0) std::memmove(buffer_.data(), unread_.data(), kept);
    const long count = syscall(SYS_pread64, fd_, &buffer_[kept], std::min(chunk_, capacity - kept), position_);
    has_failed_ = count < 0;
    const u64 added = std::max(count, 0L);
    position_ += added;
    unread_ = {buffer_.data(), kept + added};
    return added != 0;
}

void ProcReader::open_spares() {
    if (spare_proc_files == nullptr) spare_proc_files = new SpareProcFiles;
    for (std::size_t i = 0; i < process_paths.size(); ++i) {
        std::optional<CheckedFd>& file = spare_proc_files->files[i];
        if (!file || file->get() < 0) {
            // First, because the new descriptor may be given the old one's number.
            file.reset();
            file.emplace(Fd{open_proc_file(process_paths[i])});
        }
    }
}

void ProcReader::close_spares() { delete std::exchange(spare_proc_files, nullptr); }

}  // namespace pvroce::client
