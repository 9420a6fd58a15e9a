// What a device tells its drivers about itself.
#pragma once

#include "emu/abi/pvrdma/device.hpp"
#include "emu/abi/pvrdma/verbs.hpp"
#include "emu/rm/context.hpp"
#include "emu/rm/quota.hpp"

namespace pvroce::pvrdma {

// A guest's view. The host front end adds its extensions.
abi::Capabilities capabilities(const rm::Device& device, const rm::Quota& quota = {});
abi::PortAttributes port_attributes(const rm::Context& viewer);

}  // namespace pvroce::pvrdma
