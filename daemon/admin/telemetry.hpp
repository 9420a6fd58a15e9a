// The daemon's counters in DPDK's telemetry, under /pvroce.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "emu/base/event_loop.hpp"

namespace pvroce::daemon {

// A process has one, on its control thread.
class Telemetry {
public:
    Telemetry(EventLoop& loop, std::function<nlohmann::json()> statistics);
    Telemetry(const Telemetry&) = delete;
    Telemetry& operator=(const Telemetry&) = delete;
    ~Telemetry();
};

}  // namespace pvroce::daemon
