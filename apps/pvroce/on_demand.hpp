// Starts a daemon when none serves the folder.
#pragma once

#include "emu/base/fd.hpp"
#include "emu/base/runtime_dir.hpp"

namespace pvroce::apps {

// Gives a connection, which keeps a daemon that was started on demand from leaving.
Result<Fd> connect_or_start_daemon(const RuntimeDir& folder, const std::string& pvroced);

}  // namespace pvroce::apps
