// Counters, as `pvroce stat --json` shows them.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "emu/rm/device.hpp"
#include "pmd/uplink.hpp"

namespace pvroce::pmd {

nlohmann::json describe(const rm::Device& device);
nlohmann::json describe(Uplink& uplink);

}  // namespace pvroce::pmd
