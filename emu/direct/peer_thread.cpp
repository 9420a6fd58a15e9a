#include "emu/direct/peer_thread.hpp"

#include <fmt/core.h>
#include <sys/syscall.h>

#include <fstream>
#include <sstream>
#include <thread>

namespace pvroce::direct {
namespace {

struct ThreadStatus {
    // As in proc(5). A thread that has gone counts as dead.
    char state = 'X';
    long user_ticks = 0;
};

// Gives nothing if the daemon cannot tell at present, as when it has no descriptor to spare.
std::optional<ThreadStatus> status_of(const std::string& folder) {
    std::ifstream file{folder + "/stat"};
    if (!file && errno != ENOENT && errno != ESRCH) return std::nullopt;
    std::string text;
    ThreadStatus status;
    if (!std::getline(file, text, '\0')) return status;
    // The state follows the thread's name, which is in brackets and may have any characters.
    std::istringstream fields{text.substr(text.rfind(')') + 1)};
    fields >> status.state;
    constexpr int fields_before_user_time = 10;
    for (int index = 0; index <= fields_before_user_time; ++index) {
        std::string field;
        index < fields_before_user_time ? fields >> field : fields >> status.user_ticks;
    }
    return status;
}

// The file has the number of the call that a sleeping thread is in, or -1 for none, or the word "running".
bool sleeps_outside_a_copy(const std::string& folder) {
    long call = 0;
    return std::ifstream{folder + "/syscall"} >> call && call != SYS_process_vm_readv && call != SYS_process_vm_writev;
}

}  // namespace

void await_copy(pid_t process, const abi::direct::Guard& guard) {
    using namespace std::chrono_literals;
    // One copy spends under a millisecond of user time. A thread that has spent this much is busy with something else,
    // such as a signal handler, or has scribbled on the guard.
    constexpr long ticks_beyond_any_copy = 30;
    constexpr u32 quick_looks = 2000;
    const u64 copier = guard.copier.load();
    if (copier == 0) return;
    const auto is_over = [&] { return guard.copier.load() != copier; };
    for (u32 looks = 0; looks < quick_looks; ++looks) {
        if (is_over()) return;
    }
    const std::string folder =
        fmt::format("/proc/{}/task/{}", process, static_cast<u32>(copier) & ~abi::direct::Guard::is_atomic);
    std::optional<long> first_ticks;
    for (Duration pause = 10us; !is_over(); pause = std::min<Duration>(2 * pause, 10ms)) {
        if (const std::optional<ThreadStatus> status = status_of(folder)) {
            if (std::string_view{"TtZX"}.find(status->state) != std::string_view::npos) return;
            if (status->state != 'R' && sleeps_outside_a_copy(folder)) return;
            first_ticks = first_ticks.value_or(status->user_ticks);
            if (status->user_ticks - *first_ticks >= ticks_beyond_any_copy) return;
        }
        std::this_thread::sleep_for(pause);
    }
}

}  // namespace pvroce::direct
