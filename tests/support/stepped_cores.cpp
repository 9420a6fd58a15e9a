#include "tests/support/stepped_cores.hpp"

#include <sys/epoll.h>

#include "harness/guest_driver.hpp"

namespace pvroce::test {

class SteppedCores::LateCopy final : public roce::BlockedCopy {
public:
    LateCopy(SteppedCores& cores, u32 core, mem::Copier& copier, Time due)
        : cores_{cores}, core_{core}, copier_{&copier}, due_{cores.late_copies_.insert(due)} {}
    LateCopy(const LateCopy&) = delete;
    LateCopy& operator=(const LateCopy&) = delete;
    ~LateCopy() override { cores_.late_copies_.erase(due_); }

    [[nodiscard]] bool is_over() const override {
        if (copier_ != nullptr && (cores_.now >= *due_ || cores_.awaited_ == core_))
            std::exchange(copier_, nullptr)->run();
        return copier_ == nullptr;
    }

private:
    SteppedCores& cores_;
    const u32 core_;
    mutable mem::Copier* copier_;
    const std::multiset<Time>::iterator due_;
};

SteppedCores::SteppedCores(const PortMaker& make_uplink) {
    [[maybe_unused]] static const auto eal = harness::or_throw(pmd::start_eal({}));
    if (make_uplink) fabric_.port = make_uplink(*this);
    harness::or_throw(fabric_.prepare(most));
    fabric_.instruments.allows_direct = false;
    for (u32 id = 0; id < most; ++id) {
        cores_.push_back(std::make_unique<pmd::PollCore>(fabric_, id, Fd{epoll_create1(EPOLL_CLOEXEC)}));
        engines_.push_back(&cores_.back()->forwarder.engine);
        cores_.back()->forwarder.run_copier = [this, id](mem::Copier& copier) { return run(copier, id); };
    }
}

SteppedCores& SteppedCores::get() {
    static SteppedCores cores;
    cores.used = most;
    cores.stalled.reset();
    cores.turn_time = {};
    cores.keeps_peers_together = false;
    cores.blocks_for = {};
    cores.fences_system_calls = false;
    cores.set_faults({});
    cores.use_fast_paths(true);
    cores.allow_direct(false);
    return cores;
}

std::unique_ptr<roce::BlockedCopy> SteppedCores::run(mem::Copier& copier, u32 core) {
    // It takes effect from the next copy on.
    copier.fences_system_calls = fences_system_calls;
    const std::optional<Duration> wait = blocks_for && !awaited_ ? blocks_for() : std::nullopt;
    if (wait) return std::make_unique<LateCopy>(*this, core, copier, now + *wait);
    copier.run();
    return nullptr;
}

void SteppedCores::run_on(u32 core, const std::function<void()>& work) {
    // The control path would wait for blocked copies, and virtual time stands still meanwhile, so they end at once.
    awaited_ = core;
    while (engines_[core]->has_unblocked()) cores_[core]->turn(now);
    // As a real call does, it follows a turn.
    if (stalled != core) cores_[core]->turn(now);
    awaited_.reset();
    cores_[core]->run_between_turns(work);
}

void SteppedCores::pass(Duration duration) {
    constexpr u32 most_turns_at_one_time = 100'000;
    const Time end = now + duration;
    // Turns in a row after which a core still wanted another, though no frame had moved.
    u32 fruitless = 0;
    for (u32 turns = 0; now <= end; ++turns) {
        if (turns == most_turns_at_one_time) throw std::runtime_error{"a hang: the cores never come to rest"};
        bool has_worked = false;
        bool is_busy = false;
        Time next = never;
        for (u32 id = 0; id < used; ++id) {
            if (stalled == id) continue;
            has_worked |= cores_[id]->turn(now);
            // Another core that revoked the key would wait until this one next had work.
            if (engines_[id]->environment.executor->copier.holds_regions())
                throw std::runtime_error{"a hang: a core holds a key between its turns"};
            is_busy |= has_worked || engines_[id]->has_work();
            next = std::min(next, cores_[id]->deadline());
        }
        for (u32 id = 0; id < used; ++id) is_busy |= stalled != id && cores_[id]->is_wanted();
        fruitless = is_busy && !has_worked ? fruitless + 1 : 0;
        if (fruitless == most_turns_at_one_time) throw std::runtime_error{"a hang: a core has work and does none"};
        if (const auto copy = late_copies_.upper_bound(now); copy != late_copies_.end()) next = std::min(next, *copy);
        if (!is_busy && next > end) {
            now = end;
            return;
        }
        // Even a turn that finds something due, and cannot do it yet, takes a moment.
        const Time then = is_busy ? now + turn_time : std::max(next, now + std::chrono::microseconds{1});
        if (std::exchange(now, then) != then) turns = 0;
    }
}

bool SteppedCores::is_silent() {
    return late_copies_.empty() && std::ranges::all_of(cores_, [](const auto& core) {
               const roce::Engine& engine = core->forwarder.engine;
               return core->deadline() == never && !core->is_wanted() && !engine.has_work() && !engine.is_holding();
           });
}

void SteppedCores::set_faults(const std::vector<diag::FaultSpec>& faults) {
    fabric_.instruments.change(*this, [&faults](pmd::Instruments::Set& set) {
        set.faults.clear();
        for (const diag::FaultSpec& spec : faults) set.faults.push_back(std::make_shared<diag::FaultRule>(spec));
    });
    review_pairs();
}

void SteppedCores::allow_direct(bool allows) {
    fabric_.instruments.allows_direct = allows;
    review_pairs();
}

void SteppedCores::review_pairs() {
    for (u32 id = 0; id < most; ++id) cores_[id]->run_between_turns([this, id] { engines_[id]->review_pairs(); });
}

void SteppedCores::use_fast_paths(bool uses) {
    for (roce::Engine* const engine : engines_) engine->environment.uses_fast_paths = uses;
}

}  // namespace pvroce::test
