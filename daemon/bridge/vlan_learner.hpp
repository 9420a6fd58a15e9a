// Finds the VLAN of each of a guest's addresses, which its driver does not report, in its ARP and neighbour discovery.
#pragma once

#include "emu/base/rate_limit.hpp"
#include "emu/rm/cores.hpp"
#include "emu/rm/device.hpp"

namespace pvroce::daemon {

class VlanLearner {
public:
    VlanLearner(rm::Device& device, rm::Cores& cores) : device_{device}, cores_{cores} {}

    // Takes each frame that the guest sends.
    void learn(ConstBytes frame);

private:
    rm::Device& device_;
    rm::Cores& cores_;
    RateLimit changes_;
};

}  // namespace pvroce::daemon
