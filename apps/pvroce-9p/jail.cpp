#include "apps/pvroce-9p/jail.hpp"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <fstream>

#include "apps/pvroce-9p/messages.hpp"
#include "emu/base/fail.hpp"
#include "emu/base/unix_socket.hpp"

namespace pvroce::ninep {
namespace {

// The supervisor starts with the two ends of diod's socket as these descriptors. It writes "ready", or an error, to its
// standard output.
constexpr int diod_end = 3;
constexpr int proxy_end = 4;
constexpr std::string_view all_is_well = "ready";

// With no environment, so that nothing is preloaded. Each of `fds` is a descriptor and the number that it is to have.
Result<pid_t> spawn(std::vector<std::string> words, std::initializer_list<std::pair<int, int>> fds) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    std::vector<Fd> copies;
    int highest = STDERR_FILENO;
    for (const auto& [fd, number] : fds) {
        // Each is first copied to a higher number, or placing one could overwrite the next.
        copies.emplace_back(fcntl(fd, F_DUPFD_CLOEXEC, proxy_end + 1));
        posix_spawn_file_actions_adddup2(&actions, copies.back().get(), number);
        highest = std::max(highest, number);
    }
    posix_spawn_file_actions_addclosefrom_np(&actions, highest + 1);
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    pid_t pid = 0;
    const int error = posix_spawnp(&pid, arguments[0], &actions, nullptr, arguments.data(), &arguments.back());
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) return system_failure("cannot start " + words[0], error);
    return pid;
}

Result<> enter_namespaces() {
    const std::string users = fmt::format("{} {} 1", Jail::user(), geteuid());
    const std::string groups = fmt::format("{} {} 1", getegid() != 0 ? getegid() : Jail::user(), getegid());
    const auto write = [](const char* path, const std::string& text) {
        return (std::ofstream{path} << text << std::flush).good();
    };
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC) != 0 ||
        !write("/proc/self/setgroups", "deny") || !write("/proc/self/uid_map", users) ||
        !write("/proc/self/gid_map", groups) || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0) {
        return system_failure("diod is confined by a user namespace, which this user has to be allowed to make");
    }
    return {};
}

// This changes the root of every process in the mount namespace, and so diod's too.
Result<> make_root_of(const Export& exported) {
    const char* const folder = exported.folder.c_str();
    // Without NOEXEC, a library that diod loads late could be a guest's.
    mount_attr limits{.attr_set = MOUNT_ATTR_NOEXEC | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOSUID};
    if (exported.read_only) limits.attr_set |= MOUNT_ATTR_RDONLY;
    if (mount(folder, folder, nullptr, MS_BIND | MS_REC, nullptr) != 0 ||
        // glibc has a function for this only since 2.36.
        syscall(SYS_mount_setattr, AT_FDCWD, folder, AT_RECURSIVE, &limits, sizeof limits) != 0 || chdir(folder) != 0 ||
        syscall(SYS_pivot_root, ".", ".") != 0 || umount2(".", MNT_DETACH) != 0) {
        return system_failure("cannot confine diod to " + exported.folder);
    }
    return {};
}

Result<> build_jail(const Export& exported) {
    if (chdir("/") != 0) return system_failure("chdir");
    PVROCE_TRY(enter_namespaces());
    const std::string number = std::to_string(diod_end);
    const Fd proxy{proxy_end};
    const auto started = spawn(
        {access("/usr/sbin/diod", X_OK) == 0 ? "/usr/sbin/diod" : "diod", "--foreground", "--no-auth", "--no-userdb",
         "--config-file=/dev/null", "--logdest=stderr", "--export=/", "--rfdno=" + number, "--wfdno=" + number},
        {{Fd{diod_end}.get(), diod_end}, {STDERR_FILENO, STDOUT_FILENO}});
    if (!started) return fail(Cause::system_error, "{}: install the diod package", started.error().message);
    // Once diod answers, it has loaded all that it needs of the host's files.
    std::array<u8, 256> answer{};
    if (!send_message(proxy.get(), version_request()) || read_message(proxy.get(), answer).empty())
        return fail(Cause::system_error, "diod did not start");
    return make_root_of(exported);
}

}  // namespace

int Jail::run_supervisor(const Export& exported) {
    const Result<> built = build_jail(exported);
    fmt::print("{}", built ? all_is_well : built.error().message);
    (void)std::fclose(stdout);
    // diod leaves when the proxy closes its socket.
    if (built) wait(nullptr);
    return built ? 0 : 1;
}

Result<Jail> Jail::start(const Export& exported) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return system_failure("socketpair");
    Fd ours{ends[0]};
    Fd theirs{ends[1]};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return system_failure("pipe");
    const Fd report{ends[0]};
    PVROCE_LET(
        supervisor,
        spawn({"/proc/self/exe", std::string{supervisor_flag}, exported.folder, exported.read_only ? "ro" : "rw"},
              {{theirs.get(), diod_end}, {ours.get(), proxy_end}, {Fd{ends[1]}.get(), STDOUT_FILENO}}));
    theirs = {};
    Jail jail{std::move(ours), supervisor};
    std::array<char, 4096> outcome{};
    TEMP_FAILURE_RETRY(read(report.get(), outcome.data(), outcome.size() - 1));
    if (outcome.data() != all_is_well)
        return fail(Cause::system_error, "{}", outcome[0] != 0 ? outcome.data() : "the jail's supervisor died");
    return jail;
}

Jail::~Jail() {
    if (supervisor_ == 0) return;
    socket_ = {};
    waitpid(supervisor_, nullptr, 0);
}

}  // namespace pvroce::ninep
