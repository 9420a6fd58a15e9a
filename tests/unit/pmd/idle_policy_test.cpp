#include "pmd/idle_policy.hpp"

#include <gtest/gtest.h>
#include <sched.h>

#include <chrono>
#include <functional>
#include <thread>

namespace pvroce::pmd {
namespace {

// A core that may use one CPU, while another thread wants one too.
void on_a_crowded_cpu(Idle mode, const std::function<void(IdlePolicy&)>& check) {
    std::thread{[&] {
        cpu_set_t one{};
        CPU_SET(sched_getcpu(), &one);
        ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
        const std::jthread rival{[](const std::stop_token& stop) {
            while (!stop.stop_requested()) continue;
        }};
        IdlePolicy policy{mode, false};
        check(policy);
    }}.join();
}

TEST(IdlePolicy, ACrowdedCoreSleepsAtOnceUnlessAStreamIsPassing) {
    using namespace std::chrono_literals;
    const Time now = Clock::now();
    on_a_crowded_cpu(Idle::automatic, [now](IdlePolicy& policy) {
        EXPECT_TRUE(policy.should_sleep(now, now, {}));
        EXPECT_FALSE(policy.should_sleep(now, now - 10us, now - 10us));
        EXPECT_TRUE(policy.should_sleep(now, now, now - 100us));
    });
    on_a_crowded_cpu(Idle::sleep, [now](IdlePolicy& policy) { EXPECT_TRUE(policy.should_sleep(now, now, now)); });
    on_a_crowded_cpu(Idle::poll, [now](IdlePolicy& policy) { EXPECT_FALSE(policy.should_sleep(now, {}, {})); });
}

}  // namespace
}  // namespace pvroce::pmd
