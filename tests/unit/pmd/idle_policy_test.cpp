#include "pmd/idle_policy.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <chrono>

namespace pvroce::pmd {
namespace {

using namespace std::chrono_literals;

// A machine with two CPUs, whose load the test chooses.
class IdlePolicyTest : public testing::Test {
protected:
    void set_runnable(int tasks) const {
        const std::string line = "0.52 0.58 0.59 " + std::to_string(tasks) + "/467 12345\n";
        ASSERT_EQ(pwrite(load_.get(), line.data(), line.size(), 0), std::ssize(line));
    }

    [[nodiscard]] IdlePolicy make_policy(Idle mode) const { return {mode, Fd{dup(load_.get())}, 2}; }

    const Time now = Time{} + 1h;

private:
    Fd load_{memfd_create("loadavg", MFD_CLOEXEC)};
};

TEST_F(IdlePolicyTest, ACrowdedCoreSleepsAtOnceUnlessAStreamIsPassing) {
    set_runnable(3);
    IdlePolicy policy = make_policy(Idle::automatic);
    EXPECT_TRUE(policy.should_sleep(now, now, {}));
    EXPECT_FALSE(policy.should_sleep(now, now - 10us, now - 10us));
    EXPECT_TRUE(policy.should_sleep(now, now, now - 100us));
}

TEST_F(IdlePolicyTest, ACoreWithACpuToItselfSpinsForAWhile) {
    set_runnable(2);
    IdlePolicy policy = make_policy(Idle::automatic);
    EXPECT_FALSE(policy.should_sleep(now, now - 100us, {}));
    EXPECT_TRUE(policy.should_sleep(now, now - 1ms, {}));
}

TEST_F(IdlePolicyTest, ItFollowsTheLoad) {
    IdlePolicy policy = make_policy(Idle::automatic);
    Time later = now;
    for (const int runnable : {1, 12, 2}) {
        set_runnable(runnable);
        later += 10ms;
        EXPECT_EQ(policy.should_sleep(later, later, {}), runnable > 2);
    }
}

TEST_F(IdlePolicyTest, ACoreThatCannotReadTheLoadSleeps) {
    EXPECT_TRUE((IdlePolicy{Idle::automatic, Fd{}, 2}.should_sleep(now, now, {})));
}

TEST_F(IdlePolicyTest, TheOtherModesIgnoreTheLoad) {
    set_runnable(1);
    EXPECT_TRUE(make_policy(Idle::sleep).should_sleep(now, now, now));
    set_runnable(3);
    EXPECT_FALSE(make_policy(Idle::poll).should_sleep(now, {}, {}));
}

}  // namespace
}  // namespace pvroce::pmd
