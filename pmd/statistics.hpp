// A device's counters, as `pvroce stat --json` shows them.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "emu/rm/device.hpp"

namespace pvroce::pmd {

nlohmann::json describe(const rm::Device& device);

}  // namespace pvroce::pmd
