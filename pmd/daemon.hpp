// The daemon as a whole.
#pragma once

#include "pmd/idle_policy.hpp"
#include "pmd/vm_spec.hpp"

namespace pvroce::pmd {

struct DaemonOptions {
    std::vector<std::string> eal;
    std::vector<VmSpec> vms;
    Idle idle = Idle::automatic;
};

// Serves until SIGINT or SIGTERM.
Result<> run_daemon(const DaemonOptions& options);

}  // namespace pvroce::pmd
