// Maps the parts of a host program's MR that it has put in shared memory.
#pragma once

#include "emu/host/exchange.hpp"
#include "emu/mem/layout.hpp"

namespace pvroce::host {

// May give fewer parts than were listed. The rest are then copied by address, which is as correct.
Result<std::vector<mem::MappedPart>> map_shared_parts(const Exchange& exchange);

// For a command whose parts have passed that function's checks.
abi::direct::Memory describe_memory(const abi::host::RegisterMr& command, const Exchange& exchange);

}  // namespace pvroce::host
