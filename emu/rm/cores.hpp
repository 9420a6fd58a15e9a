// What the control path needs of the poll cores.
#pragma once

#include <atomic>
#include <functional>

#include "emu/abi/limits.hpp"
#include "emu/base/fault.hpp"
#include "emu/base/types.hpp"

namespace pvroce::rm {

class Client;

// A data-path fault, on its way to be explained by the control thread.
struct Incident {
    Fault fault;
    u64 client;
    Qpn qpn;
};

class Cores {
public:
    virtual ~Cores() = default;

    [[nodiscard]] virtual u32 count() const = 0;

    // Runs `work` on a core between two turns, and returns once its completions are published.
    virtual void run_on(u32 core, const std::function<void()>& work) = 0;

    // Returns once no core can hold anything that was unpublished before the call.
    virtual void synchronize() = 0;

    // Every core answers a watched client's doorbells. Both calls wait for the cores.
    virtual void watch(Client& client) = 0;
    virtual void unwatch(Client& client) = 0;

    // These two never wait, and are safe on a poll core.
    virtual void wake(u32 core) = 0;
    virtual void report(const Incident& incident) = 0;

    // How many groups of QPs each core owns.
    std::array<std::atomic<u32>, abi::limits::cores> groups{};
    // A frame costs far more between two cores' caches than within one. Tests clear this to make frames cross.
    std::atomic<bool> keeps_peers_together{true};
};

}  // namespace pvroce::rm
