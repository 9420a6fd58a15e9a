// The oneTBB threads on which commands and teardown run.
#pragma once

#include "emu/base/event_loop.hpp"

namespace pvroce::daemon {

std::unique_ptr<Workers> make_workers(EventLoop& loop);

}  // namespace pvroce::daemon
