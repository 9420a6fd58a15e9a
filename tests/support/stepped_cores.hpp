// The daemon's own poll cores and switch, given their turns by the caller's thread, on virtual time.
#pragma once

#include "pmd/poll_core.hpp"

namespace pvroce::test {

class SteppedCores final : public rm::Cores {
public:
    static constexpr u32 most = 2;

    using PortMaker = std::function<std::unique_ptr<pmd::Port>(rm::Cores&)>;

    explicit SteppedCores(const PortMaker& make_uplink = {});
    // One without an uplink that lasts, because they are slow to make. Each call puts its settings back.
    static SteppedCores& get();

    [[nodiscard]] u32 count() const override { return used; }
    void run_on(u32 core, const std::function<void()>& work) override;
    [[nodiscard]] bool is_stalled(u32 core) const override { return stalled == core; }
    // Every core is between two turns.
    bool synchronize_with(rm::CoreSet /*needed*/) override { return true; }
    void watch(rm::Context& client, u32 core) override { cores_[core]->watch(client); }
    void unwatch(rm::Context& client, u32 core) override { cores_[core]->unwatch(client); }
    void wake(u32 /*core*/) override {}
    void wake_for(const rm::Context& client, u32 core) override { cores_[core]->wake_for(client); }
    void report(const diag::Incident& /*incident*/) override {}

    // Throws if the cores never let time go on.
    void pass(Duration duration);
    // Whether nothing more will happen by itself.
    [[nodiscard]] bool is_silent();
    void set_faults(const std::vector<diag::FaultSpec>& faults);
    void use_fast_paths(bool uses);
    // It is off at first, so that tests of the transport see frames.
    void allow_direct(bool allows);

    [[nodiscard]] pmd::PollCore& core(u32 id) const { return *cores_[id]; }
    [[nodiscard]] std::span<roce::Engine* const> engines() const { return engines_; }
    pmd::Switch& roce_switch() { return fabric_.roce_switch; }

    Time now{std::chrono::seconds{1}};
    u32 used = most;
    // A core that gets no turns.
    std::optional<u32> stalled;
    // How long a round of turns takes if it finds work.
    Duration turn_time{0};
    // It is asked before each copy by system call. If it gives a time, the copy blocks, and is made only after that.
    std::function<std::optional<Duration>()> blocks_for;
    bool fences_system_calls = false;

private:
    class LateCopy;

    std::unique_ptr<roce::BlockedCopy> run(mem::Copier& copier, u32 core);
    void review_pairs();

    // When each blocked copy ends.
    std::multiset<Time> late_copies_;
    // The core whose blocked copies the control path is waiting for.
    std::optional<u32> awaited_;
    pmd::Fabric fabric_;
    std::vector<std::unique_ptr<pmd::PollCore>> cores_;
    std::vector<roce::Engine*> engines_;
};

}  // namespace pvroce::test
