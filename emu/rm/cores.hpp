// What the control path needs of the poll cores.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "emu/abi/limits.hpp"
#include "emu/base/qp_error.hpp"
#include "emu/base/types.hpp"
#include "emu/diag/incident.hpp"

namespace pvroce::rm {

class Context;

// A bit for each core.
using CoreSet = u32;
static_assert(abi::limits::cores <= 32);

class Cores {
public:
    virtual ~Cores() = default;

    [[nodiscard]] virtual u32 count() const = 0;

    // Runs `work` on a core between two turns, and returns once its completions are published.
    virtual void run_on(u32 core, const std::function<void()>& work) = 0;

    // Whether the core has been in one turn for far too long, as when a copy waits for a client's page.
    [[nodiscard]] virtual bool is_stalled(u32 /*core*/) const { return false; }

    // Waits for a grace period: until no core can hold anything that was unpublished before the call. It gives up on
    // a stalled core that is not `needed`, and then returns false.
    virtual bool synchronize_with(CoreSet needed) = 0;
    void synchronize() { synchronize_with(~CoreSet{0}); }
    // Frees something once the cores that were given up on have moved on.
    virtual void free_later(std::shared_ptr<const void> unpublished) { unpublished.reset(); }
    void retire(std::shared_ptr<const void> unpublished, CoreSet needed = 0) {
        if (!synchronize_with(needed)) free_later(std::move(unpublished));
    }

    // For statistics. These two wait for no core.
    virtual void add_client(const Context& /*client*/) {}
    virtual void remove_client(const Context& /*client*/) {}
    // A core answers the doorbells of the clients that it watches. Both calls wait for that core.
    virtual void watch(Context& client, u32 core) = 0;
    virtual void unwatch(Context& client, u32 core) = 0;

    // These never wait, and are safe on a poll core.
    virtual void wake(u32 core) = 0;
    // Also has the core look at a client that it has stopped polling.
    virtual void wake_for(const Context& /*client*/, u32 core) { wake(core); }
    virtual void report(const diag::Incident& incident) = 0;

    // How many groups of QPs each core owns.
    std::array<std::atomic<u32>, abi::limits::cores> groups{};
    // A frame costs far more between two cores' caches than within one. Tests clear this to make frames cross.
    std::atomic<bool> keeps_peers_together{true};
};

}  // namespace pvroce::rm
