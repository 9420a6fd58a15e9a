// Takes guests' connections.
#pragma once

#include "apps/pvroce-9p/jail.hpp"

namespace pvroce::ninep {

// Returns at SIGINT or SIGTERM.
Result<> serve(const Export& exported, const std::string& address, u16 port);

}  // namespace pvroce::ninep
