#include "client/memory/process_status.hpp"

#include <linux/capability.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <string>

#include "client/memory/proc_reader.hpp"

namespace pvroce::client {
namespace {

// It is then still counted as a thread, but has let go of the executable with the rest of the memory.
bool main_thread_has_exited() {
    char first = 0;
    return readlink("/proc/thread-self/exe", &first, 1) > 0 && readlink("/proc/self/exe", &first, 1) < 0 &&
           errno == ENOENT;
}

// A ring need not be mapped: the program can give it memory of its own.
bool has_io_uring(int descriptors) {
    for (int fd = 0; fd < descriptors; ++fd) {
        struct statfs system{};
        if (fstatfs(fd, &system) != 0 || system.f_type != ANON_INODE_FS_MAGIC) continue;
        std::array<char, 32> name{};
        const std::string link = "/proc/thread-self/fd/" + std::to_string(fd);
        if (readlink(link.c_str(), name.data(), name.size() - 1) > 0 &&
            std::string_view{name.data()} == "anon_inode:[io_uring]") {
            return true;
        }
    }
    return false;
}

}  // namespace

ProcessStatus ProcessStatus::read() {
    ProcessStatus status;
    ProcReader file{ProcFile::status};
    while (const auto line = file.next_line()) {
        if (auto size = field_of(*line, "FDSize:")) status.descriptors_ = static_cast<int>(take_number(*size));
        if (auto pinned = field_of(*line, "VmPin:")) status.has_counted_pins_ = take_number(*pinned) != 0;
        if (auto set = field_of(*line, "CapPrm:"))
            status.may_lock_any_ = (take_number(*set, 16) >> CAP_IPC_LOCK & 1) != 0;
        if (auto field = field_of(*line, "Threads:")) {
            const u64 threads = take_number(*field);
            status.is_single_threaded_ = threads == 1 || (threads == 2 && main_thread_has_exited());
        }
    }
    return status;
}

// io_uring does not count the pins of a process that no limit applies to.
bool ProcessStatus::may_have_pins() const { return has_counted_pins_ || (may_lock_any_ && has_io_uring(descriptors_)); }

}  // namespace pvroce::client
