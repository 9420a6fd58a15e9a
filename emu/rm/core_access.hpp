// The one way from a context's control path to the poll cores. It honours Context::blocked_cores.
#pragma once

#include "emu/rm/context.hpp"

namespace pvroce::rm {

// One thread at a time uses it, and never a poll core, because its methods wait for cores.
class CoreAccess {
public:
    CoreAccess(Cores& cores, Context& context) : cores_{cores}, context_{context} {}

    // Runs `work` on a core between two turns, at a moment when the context is not blocked there.
    void run_on(u32 core, const std::function<void()>& work) const;

    // Returns when nothing that was unpublished before the call is in use on the context's cores, or by a copy that
    // they began. It returns false if it gave up on another core, which is stalled and may still hold a pointer.
    [[nodiscard]] bool synchronize() const;
    // Frees something that has been unpublished, once no core can hold it.
    void retire(std::shared_ptr<const void> unpublished) const;

    // From now on the core answers the context's doorbells, and synchronize() never gives up on it.
    void use(u32 core);
    // Visits the cores that have had any of the context's QPs. No other core touches its memory.
    template <class Visit>
    void each_used(const Visit& visit) const {
        for (CoreSet rest = used_; rest != 0; rest &= rest - 1) visit(static_cast<u32>(std::countr_zero(rest)));
    }
    // The first step of a teardown: no core answers the context's doorbells any more.
    void unwatch() const;
    // Has the core poll the context again, if it had stopped because the context was idle.
    void wake(u32 core) const { cores_.wake_for(context_, core); }

private:
    Cores& cores_;
    Context& context_;
    CoreSet used_ = 0;
};

}  // namespace pvroce::rm
