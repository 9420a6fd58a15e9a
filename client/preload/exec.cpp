// The libc calls that start a program. One that starts without LD_PRELOAD, as under `env -i`, cannot say why it finds
// no device. So these say it beforehand, if the program is one that uses RDMA. Each then passes straight through.
#include <cstring>

#include "client/entry.hpp"
#include "client/executable.hpp"
#include "client/notice.hpp"
#include "emu/base/text.hpp"

namespace pvroce::client {
namespace {

// Apart from its caller, so that other starts do not pay for its buffer on a small stack.
[[gnu::noinline]] void warn_if_it_uses_rdma(const char* file, bool searches_path) {
    const int saved = errno;
    if (const sanitizers::Unchecked unchecked; Executable{file, searches_path}.uses_rdma()) {
        std::string_view rest = file;
        while (!rest.empty() && plain_character_size(rest) != 0) rest.remove_prefix(plain_character_size(rest));
        tell_user(rest.empty() ? file : "a program",
                  " starts without LD_PRELOAD, so it will find no pvroce0: pass on all that `pvroce env` prints");
    }
    errno = saved;
}

void check_environment(const char* file, bool searches_path, char* const* environment) {
    for (; environment != nullptr && *environment != nullptr; ++environment) {
        if (has_prefix(*environment, "LD_PRELOAD=") && std::strstr(*environment, "libpvroce-preload") != nullptr)
            return;
    }
    if (file != nullptr) warn_if_it_uses_rdma(file, searches_path);
}

using Exec = int (*)(const char*, char* const*);
using ExecWith = int (*)(const char*, char* const*, char* const*);

auto next_execv() { return PVROCE_NEXT_AS(Exec, "execv"); }
auto next_execvp() { return PVROCE_NEXT_AS(Exec, "execvp"); }
auto next_execve() { return PVROCE_NEXT_AS(ExecWith, "execve"); }
auto next_execvpe() { return PVROCE_NEXT_AS(ExecWith, "execvpe"); }

// Looking these up later could happen after vfork(), or in a signal handler, where dlsym() is not safe.
[[gnu::constructor]] void find_exec_calls_early() {
    next_execv();
    next_execvp();
    next_execve();
    next_execvpe();
}

}  // namespace

PVROCE_EXPORT int hook_execv(const char* file, char* const* arguments) asm("execv");
int hook_execv(const char* file, char* const* arguments) {
    check_environment(file, false, environ);
    return next_execv()(file, arguments);
}

PVROCE_EXPORT int hook_execvp(const char* file, char* const* arguments) asm("execvp");
int hook_execvp(const char* file, char* const* arguments) {
    check_environment(file, true, environ);
    return next_execvp()(file, arguments);
}

PVROCE_EXPORT int hook_execve(const char* file, char* const* arguments, char* const* environment) asm("execve");
int hook_execve(const char* file, char* const* arguments, char* const* environment) {
    check_environment(file, false, environment);
    return next_execve()(file, arguments, environment);
}

PVROCE_EXPORT int hook_execvpe(const char* file, char* const* arguments, char* const* environment) asm("execvpe");
int hook_execvpe(const char* file, char* const* arguments, char* const* environment) {
    check_environment(file, true, environment);
    return next_execvpe()(file, arguments, environment);
}

}  // namespace pvroce::client
