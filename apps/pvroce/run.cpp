// `pvroce run`: a command with the preloaded library, and a daemon for as long as it needs one.
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "apps/pvroce/commands.hpp"
#include "apps/pvroce/on_demand.hpp"
#include "apps/pvroce/run_instruments.hpp"
#include "emu/base/fail.hpp"
#include "emu/base/text.hpp"

namespace pvroce::apps {
namespace {

namespace fs = std::filesystem;

void prepend(const char* variable, const std::string& entry) {
    const char* const rest = std::getenv(variable);
    setenv(variable, (rest != nullptr && *rest != '\0' ? entry + ":" + rest : entry).c_str(), 1);
}

// The library is found from this program, so that an installed prefix can be moved.
Result<> preload(const fs::path& programs) {
    for (const char* const relative : {PVROCE_LIBRARY_FROM_BIN, "../client"}) {
        const fs::path library = (programs / relative / "libpvroce-preload.so").lexically_normal();
        if (!fs::exists(library)) continue;
        if (library.string().find(':') != std::string::npos) {
            return fail(Cause::bad_argument, "{} cannot be preloaded: install pvroce in a path without a colon",
                        library.string());
        }
        // LD_PRELOAD splits at spaces, and LD_LIBRARY_PATH does not.
        const bool has_space = library.string().find(' ') != std::string::npos;
        if (has_space) prepend("LD_LIBRARY_PATH", library.parent_path());
        prepend("LD_PRELOAD", has_space ? library.filename() : library);
        // gcc's AddressSanitizer otherwise refuses to start behind a preloaded library. The user's own options follow,
        // and so win.
        prepend("ASAN_OPTIONS", "verify_asan_link_order=0");
        return {};
    }
    return fail(Cause::system_error, "libpvroce-preload.so is missing from {}: install pvroce again",
                (programs / PVROCE_LIBRARY_FROM_BIN).lexically_normal().string());
}

// Passes on the signals that were meant for the command, and ends as it did.
int wait_for(pid_t child, const sigset_t& signals) {
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        siginfo_t received{};
        // The terminal signals the whole group itself.
        if (sigwaitinfo(&signals, &received) > 0 && received.si_signo != SIGCHLD && received.si_code != SI_KERNEL) {
            kill(child, received.si_signo);
        }
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

Result<int> run_command(const RuntimeDir& folder, const RunOptions& options) {
    const fs::path programs = fs::read_symlink("/proc/self/exe").parent_path();
    // An ignored SIGCHLD would discard the statuses of both children.
    (void)std::signal(SIGCHLD, SIG_DFL);
    PVROCE_LET(connection, connect_or_start_daemon(folder, programs / "pvroced"));
    PVROCE_TRY(preload(programs));
    RunInstruments instruments;
    PVROCE_TRY(instruments.begin(folder, options));
    setenv("PVROCE_RUNTIME_DIR", folder.path().c_str(), 1);
    setenv("PVROCE_MEMORY", options.memory.c_str(), 1);
    if (options.path) setenv("PVROCE_PATH", options.path->c_str(), 1);

    sigset_t signals;
    sigset_t original;
    sigemptyset(&signals);
    for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM})
        sigaddset(&signals, signal);
    sigprocmask(SIG_BLOCK, &signals, &original);
    const pid_t child = fork();
    if (child < 0) return system_failure("fork");
    if (child > 0) {
        instruments.start_writing();
        const int status = wait_for(child, signals);
        PVROCE_TRY(instruments.end());
        return status;
    }

    sigprocmask(SIG_SETMASK, &original, nullptr);
    std::vector<std::string> words = options.command;
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    execvp(arguments[0], arguments.data());
    const int code = errno;
    fmt::print(stderr, "pvroce: {}\n", printable(system_failure("cannot run " + words[0], code).value().message));
    // As a shell would.
    _exit(code == ENOENT ? 127 : 126);
}

}  // namespace pvroce::apps
