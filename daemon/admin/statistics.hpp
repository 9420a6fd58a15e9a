// Counters, as `pvroce stat --json` shows them.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "emu/host/server.hpp"
#include "emu/offload/backend.hpp"
#include "pmd/port/uplink.hpp"
#include "pmd/stats_snapshot.hpp"

namespace pvroce::daemon {

nlohmann::json describe(const rm::Device& device);
nlohmann::json describe(const offload::Backend& backend);
// Sets `client_list` and `qp_list`. `names` gives each client's name by its id. The daemon's own client, for QP 1, is
// left out.
void add_snapshot(nlohmann::json& status, pmd::StatsSnapshot snapshot, const std::map<u64, host::Program>& names);
nlohmann::json describe(pmd::Uplink& uplink);

}  // namespace pvroce::daemon
