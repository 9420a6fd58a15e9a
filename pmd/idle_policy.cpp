#include "pmd/idle_policy.hpp"

#include <fcntl.h>
#include <sched.h>

#include "emu/base/text.hpp"

namespace pvroce::pmd {
namespace {

// Long enough to bridge the gaps in a stream of requests.
constexpr std::chrono::microseconds longest_spin{200};
// The neighbour is working on a burst, and the shortest nap outlasts that.
constexpr std::chrono::microseconds stream_gap{50};
constexpr std::chrono::milliseconds sample_interval{2};

long usable_cpus(bool pinned) {
    cpu_set_t allowed;
    if (pinned || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
    return CPU_COUNT(&allowed);
}

}  // namespace

IdlePolicy::IdlePolicy(Idle mode, bool pinned)
    : IdlePolicy{mode, Fd{open("/proc/loadavg", O_RDONLY | O_CLOEXEC)}, usable_cpus(pinned)} {}

IdlePolicy::IdlePolicy(Idle mode, Fd load_file, long cpus)
    : mode_{mode}, load_file_{std::move(load_file)}, cpus_{cpus} {}

bool IdlePolicy::should_sleep(Time now, Time last_work, Time last_stream) {
    if (mode_ != Idle::automatic) return mode_ == Idle::sleep;
    if (now - last_work >= longest_spin) return true;
    if (now < last_stream + stream_gap) return false;
    if (now >= next_sample_) {
        spinning_is_free_ = has_cpu_to_spare();
        next_sample_ = now + sample_interval;
    }
    // Spinning in the way of a program that waits for us adds its whole length to that program's latency.
    return !spinning_is_free_;
}

// The fourth field of the file is "runnable/all", and counts this thread.
bool IdlePolicy::has_cpu_to_spare() const {
    std::array<char, 128> buffer{};
    if (pread(load_file_.get(), buffer.data(), buffer.size() - 1, 0) <= 0) return false;
    std::string_view text{buffer.data()};
    text = text.substr(0, text.find('/'));
    const auto runnable = parse_number<long>(text.substr(text.rfind(' ') + 1));
    return runnable && *runnable <= cpus_;
}

}  // namespace pvroce::pmd
