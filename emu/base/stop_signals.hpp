// SIGINT and SIGTERM, as a descriptor.
#pragma once

#include <sys/signalfd.h>

#include <csignal>

#include "emu/base/fd.hpp"

namespace pvroce {

// Must come before any thread is started, so that all inherit the mask.
inline Result<Fd> catch_stop_signals() {
    (void)std::signal(SIGPIPE, SIG_IGN);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    return Fd::adopt(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd");
}

}  // namespace pvroce
