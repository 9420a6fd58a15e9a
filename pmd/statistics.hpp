// Counters, as `pvroce stat --json` shows them.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "emu/offload/backend.hpp"
#include "pmd/uplink.hpp"

namespace pvroce::pmd {

nlohmann::json describe(const rm::Device& device);
nlohmann::json describe(const offload::Backend& backend);
nlohmann::json describe(Uplink& uplink);

}  // namespace pvroce::pmd
