// The libc calls by which programs reach the device's files. Every other path and descriptor passes straight through.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <tuple>

#include "client/entry.hpp"
#include "client/preload/rdma_cm.hpp"
#include "emu/abi/host.hpp"
#include "emu/base/runtime_dir.hpp"

namespace pvroce::client {
namespace {

// All of these calls take up to six integers or pointers, which one signature can pass on unchanged.
using Word = std::intptr_t;
using AnyCall = Word (*)(Word, Word, Word, Word, Word, Word);
using Arguments = std::array<Word, 6>;

constexpr const char* class_path = "/sys/class/infiniband";
constexpr std::string_view class_folder = class_path;
constexpr std::string_view node_folder = "/dev/infiniband/";

bool names_our_device(std::string_view rest) {
    const std::string_view name = abi::host::device_name;
    return rest.starts_with(name) && (rest.size() == name.size() || rest[name.size()] == '/');
}

// The class folder itself is ours only on a machine that has none.
bool is_our_sysfs(std::string_view path) {
    if (!path.starts_with(class_folder)) return false;
    const std::string_view rest = path.substr(class_folder.size());
    if (rest.empty() || rest == "/") return syscall(SYS_faccessat, AT_FDCWD, class_path, F_OK) != 0;
    return rest[0] == '/' && names_our_device(rest.substr(1));
}

// Apart from call_with_path(), so that other paths do not pay for the buffer on a small stack.
[[gnu::noinline]] Word call_redirected(AnyCall next, Arguments with, std::size_t index, bool opens) {
    const std::string_view path = std::bit_cast<const char*>(with[index]);
    const char* const folder = std::getenv("PVROCE_RUNTIME_DIR");
    std::array<char, PATH_MAX> redirected;
    if (opens && path == rdma_cm::device_path) return rdma_cm::open_channel(static_cast<int>(with[index + 1]));
    if (path == rdma_cm::device_path ||
        (path.starts_with(node_folder) && names_our_device(path.substr(node_folder.size())))) {
        // Programs check only that a character device is there.
        with[index] = std::bit_cast<Word>(+"/dev/null");
    } else if (folder != nullptr && is_our_sysfs(path)) {
        std::snprintf(redirected.data(), redirected.size(), "%s%s%s", folder, RuntimeDir::sysfs_name,
                      path.data() + class_folder.size());
        with[index] = std::bit_cast<Word>(redirected.data());
    }
    return std::apply(next, with);
}

Word call_with_path(AnyCall next, const Arguments& with, std::size_t index, bool opens) {
    const auto* const path = std::bit_cast<const char*>(with[index]);
    const auto starts_with = [path](std::string_view prefix) {
        return std::strncmp(path, prefix.data(), prefix.size()) == 0;
    };
    if (path == nullptr || (!starts_with(class_folder) && !starts_with(node_folder))) return std::apply(next, with);
    return call_redirected(next, with, index, opens);
}

// librdmacm wants a character device, and the kernel's own device number if the kernel has one.
int describe_channel(int result, int fd, struct stat* status) {
    if (result != 0 || !rdma_cm::may_own(fd) || !S_ISFIFO(status->st_mode)) return result;
    struct stat real{};
    status->st_mode = S_IFCHR | S_IRUSR | S_IWUSR;
    status->st_rdev = syscall(SYS_newfstatat, AT_FDCWD, rdma_cm::device_path, &real, 0) == 0 ? real.st_rdev : 0;
    return 0;
}

}  // namespace

// The assembler names keep libc's headers from renaming or redeclaring these.
#define PVROCE_PATH_HOOK(name, index, opens)                                                         \
    PVROCE_EXPORT Word hook_##name(Word, Word, Word, Word, Word, Word) asm(#name);                   \
    Word hook_##name(Word a, Word b, Word c, Word d, Word e, Word f) {                               \
        return call_with_path(PVROCE_NEXT_AS(AnyCall, #name), {a, b, c, d, e, f}, (index), (opens)); \
    }

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's names.
PVROCE_PATH_HOOK(open, 0, true)
PVROCE_PATH_HOOK(open64, 0, true)
PVROCE_PATH_HOOK(__open_2, 0, true)
PVROCE_PATH_HOOK(__open64_2, 0, true)
PVROCE_PATH_HOOK(openat, 1, true)
PVROCE_PATH_HOOK(openat64, 1, true)
PVROCE_PATH_HOOK(__openat_2, 1, true)
PVROCE_PATH_HOOK(__openat64_2, 1, true)
PVROCE_PATH_HOOK(fopen, 0, false)
PVROCE_PATH_HOOK(fopen64, 0, false)
PVROCE_PATH_HOOK(opendir, 0, false)
PVROCE_PATH_HOOK(scandir, 0, false)
PVROCE_PATH_HOOK(scandir64, 0, false)
PVROCE_PATH_HOOK(stat, 0, false)
PVROCE_PATH_HOOK(stat64, 0, false)
PVROCE_PATH_HOOK(lstat, 0, false)
PVROCE_PATH_HOOK(lstat64, 0, false)
PVROCE_PATH_HOOK(fstatat, 1, false)
PVROCE_PATH_HOOK(fstatat64, 1, false)
PVROCE_PATH_HOOK(statx, 1, false)
PVROCE_PATH_HOOK(access, 0, false)
PVROCE_PATH_HOOK(faccessat, 1, false)
PVROCE_PATH_HOOK(readlink, 0, false)
PVROCE_PATH_HOOK(realpath, 0, false)
PVROCE_PATH_HOOK(__realpath_chk, 0, false)
PVROCE_PATH_HOOK(getxattr, 0, false)
PVROCE_PATH_HOOK(lgetxattr, 0, false)
// NOLINTEND(bugprone-reserved-identifier)

using Fstat = int (*)(int, struct stat*);
PVROCE_EXPORT int hook_fstat(int fd, struct stat* status) asm("fstat");
int hook_fstat(int fd, struct stat* status) {
    return describe_channel(PVROCE_NEXT_AS(Fstat, "fstat")(fd, status), fd, status);
}

PVROCE_EXPORT int hook_fstat64(int fd, struct stat* status) asm("fstat64");
int hook_fstat64(int fd, struct stat* status) {
    return describe_channel(PVROCE_NEXT_AS(Fstat, "fstat64")(fd, status), fd, status);
}

}  // namespace pvroce::client
