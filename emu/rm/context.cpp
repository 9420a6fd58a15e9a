#include "emu/rm/context.hpp"

namespace pvroce::rm {
namespace {

u32 next_serial() {
    static std::atomic<u32> contexts_made{0};
    return contexts_made++;
}

}  // namespace

Context::Context(Device& device, Cores& cores, ContextSetup setup, const Handles<Qp>& qps)
    : device_{device},
      cores_{cores},
      setup_{std::move(setup)},
      qps_{qps},
      serial_{next_serial()},
      scans_(cores.count()) {}

}  // namespace pvroce::rm
