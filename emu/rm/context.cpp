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

void Context::answer_doorbells(u32 core) const {
    PVROCE_ASSERT(is_on_core(core));
    doorbells(core).drain([this, core](u32 handle) {
        Qp* const qp = find_qp(handle);
        // A doorbell can outlive its QP.
        if (qp == nullptr) return;
        const u32 owner = qp->core.load(std::memory_order_acquire);
        if (owner == core) {
            qp->wake();
        } else {
            ring(owner, handle);
        }
    });
}

}  // namespace pvroce::rm
