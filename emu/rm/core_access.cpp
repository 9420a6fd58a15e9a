#include "emu/rm/core_access.hpp"

#include <thread>

namespace pvroce::rm {

void CoreAccess::run_on(u32 core, const std::function<void()>& work) const {
    constexpr std::chrono::milliseconds retry_interval{1};
    // Only the core changes its bit, so the bit is tested there. The wait is here, so the core serves others meanwhile.
    bool has_run = false;
    const std::function<void()> attempt = [&] {
        PVROCE_ASSERT(is_on_core(core));
        if (context_.is_blocked_on(core)) return;
        work();
        has_run = true;
    };
    for (;; std::this_thread::sleep_for(retry_interval)) {
        cores_.run_on(core, attempt);
        if (has_run) return;
    }
}

bool CoreAccess::synchronize() const {
    const bool all_passed = cores_.synchronize_with(used_);
    // A stuck copy outlives the turn that began it, so the grace period does not cover it.
    while (const CoreSet blocked = context_.blocked_cores.load())
        run_on(static_cast<u32>(std::countr_zero(blocked)), [] {});
    return all_passed;
}

void CoreAccess::retire(std::shared_ptr<const void> unpublished) const {
    if (!synchronize()) cores_.free_later(std::move(unpublished));
}

void CoreAccess::use(u32 core) {
    if ((used_ & core_bit(core)) != 0) return;
    used_ |= core_bit(core);
    run_on(core, [this, core] { cores_.watch(context_, core); });
}

void CoreAccess::unwatch() const {
    each_used([this](u32 core) { run_on(core, [this, core] { cores_.unwatch(context_, core); }); });
}

}  // namespace pvroce::rm
