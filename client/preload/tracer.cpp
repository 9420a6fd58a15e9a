#include "client/preload/tracer.hpp"

#include <linux/prctl.h>
#include <unistd.h>

#include "client/entry.hpp"

namespace pvroce::client {
namespace {

using Argument = unsigned long;

// The kernel has no call that tells. A child does not inherit the choice, so this is the pid that made it.
constinit std::atomic<pid_t> has_own_tracer{0};

// Likewise the pid that has named the daemon, and the one that has let its peers in, which includes the daemon.
constinit std::atomic<pid_t> has_named_daemon{0};
constinit std::atomic<pid_t> admits_peers{0};

auto next_prctl() { return PVROCE_NEXT_AS(int (*)(int, ...), "prctl"); }

// Crash handlers name a tracer from a signal handler, where dlsym() is not safe.
[[gnu::constructor]] void find_prctl_early() { next_prctl(); }

}  // namespace

void offer_tracing(pid_t daemon) {
    const pid_t own = getpid();
    if (daemon <= 0 || has_own_tracer == own || admits_peers == own) return;
    if (next_prctl()(PR_SET_PTRACER, static_cast<Argument>(daemon)) == 0) has_named_daemon = own;
}

void admit_peers() {
    const pid_t own = getpid();
    if (has_named_daemon == own && has_own_tracer != own && admits_peers.exchange(own) != own)
        next_prctl()(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
}

PVROCE_EXPORT int hook_prctl(int option, Argument a, Argument b, Argument c, Argument d) asm("prctl");
int hook_prctl(int option, Argument a, Argument b, Argument c, Argument d) {
    if (option == PR_SET_PTRACER) has_own_tracer = a != 0 ? getpid() : 0;
    return next_prctl()(option, a, b, c, d);
}

}  // namespace pvroce::client
