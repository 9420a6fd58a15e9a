// Asks the daemon.
#pragma once

#include <nlohmann/json.hpp>

#include "emu/base/runtime_dir.hpp"

namespace pvroce::apps {

// Waits a moment for a daemon that is just starting.
Result<nlohmann::json> ask_daemon(const RuntimeDir& folder, const nlohmann::json& request);

}  // namespace pvroce::apps
