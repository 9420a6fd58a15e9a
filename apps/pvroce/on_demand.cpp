#include "apps/pvroce/on_demand.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "emu/abi/host/protocol.hpp"
#include "emu/base/fail.hpp"
#include "emu/base/unix_socket.hpp"

namespace pvroce::apps {
namespace {

// An answer shows that the daemon has counted this connection, and was not just leaving.
Fd try_to_connect(const RuntimeDir& folder) {
    auto socket = connect_unix(folder.host_socket(), SOCK_SEQPACKET);
    abi::Request request = abi::Request::of(abi::host::Describe{});
    request.tag = abi::host::library_versions.tag();
    const timeval timeout{10, 0};
    abi::Response response{};
    const bool answered = socket && setsockopt(socket->get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0 &&
                          send_message(socket->get(), bytes_of(request)) &&
                          recv(socket->get(), &response, sizeof response, 0) > 0;
    return answered ? std::move(*socket) : Fd{};
}

// The daemon keeps nothing of this run's: no terminal, descriptor, folder, signal mask or preloaded library.
Result<pid_t> spawn_daemon(const RuntimeDir& folder, std::string pvroced, const Fd& lock) {
    const std::string log = folder.log_file();
    constexpr int lock_number = 3;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, lock.get(), lock_number);
    posix_spawn_file_actions_addclosefrom_np(&actions, lock_number + 1);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC,
                                     S_IRUSR | S_IWUSR);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    posix_spawn_file_actions_addchdir_np(&actions, "/");
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t signals;
    sigfillset(&signals);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);

    std::string option = fmt::format("--on-demand={}", lock_number);
    std::string runtime = "PVROCE_RUNTIME_DIR=" + folder.path();
    const std::array<char*, 3> arguments{pvroced.data(), option.data(), nullptr};
    std::vector<char*> environment{runtime.data()};
    for (char** entry = environ; *entry != nullptr; ++entry) {
        if (std::string_view{*entry}.starts_with("LD_LIBRARY_PATH=")) environment.push_back(*entry);
    }
    environment.push_back(nullptr);
    pid_t pid = 0;
    const int error = posix_spawn(&pid, pvroced.c_str(), &actions, &attributes, arguments.data(), environment.data());
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    if (error != 0) return system_failure("cannot start " + pvroced, error);
    return pid;
}

std::string last_line(const std::string& path) {
    std::ifstream file{path};
    std::string last;
    for (std::string line; std::getline(file, line);) last = line;
    return last;
}

}  // namespace

Result<Fd> connect_or_start_daemon(const RuntimeDir& folder, const std::string& pvroced) {
    using namespace std::chrono_literals;
    pid_t started = 0;
    for (const Time deadline = Clock::now() + 30s; Clock::now() < deadline; std::this_thread::sleep_for(2ms)) {
        if (Fd connection = try_to_connect(folder)) return connection;
        if (!folder.is_own()) {
            return fail(Cause::system_error, "no daemon serves {}, which is another user's: start pvroced as that user",
                        folder.path());
        }
        if (started != 0) {
            if (waitpid(started, nullptr, WNOHANG) == 0) continue;
            return fail(Cause::system_error, "the daemon did not start: {}", last_line(folder.log_file()));
        }
        // Whoever gets the folder's lock starts the daemon and hands the lock on, so concurrent runs start one.
        if (const Result<Fd> lock = folder.lock()) {
            PVROCE_LET(pid, spawn_daemon(folder, pvroced, *lock));
            started = pid;
        }
    }
    return fail(Cause::system_error, "the daemon that holds {} does not answer", folder.path());
}

}  // namespace pvroce::apps
