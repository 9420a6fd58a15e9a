#include <gtest/gtest.h>

#include <set>

#include "emu/abi/host/doorbell.hpp"
#include "emu/base/mapping.hpp"

namespace pvroce::test {

TEST(RingIndex, TellsFullFromEmptyAndRefusesTheImpossible) {
    constexpr u32 depth = 8;
    constexpr u32 head = 0xfffffffe;
    EXPECT_EQ(abi::count_from_index(14, head, head + depth, depth), head);
    EXPECT_EQ(abi::count_from_index(6, head, head + depth, depth), head + depth);
    EXPECT_FALSE(abi::count_from_index(7, head, head + depth, depth));
    EXPECT_FALSE(abi::count_from_index(13, head, head + depth, depth));
    EXPECT_FALSE(abi::count_from_index(16, head, head + depth, depth));
}

TEST(RingIndex, EventRingsWorkAtTheSizeThatTheDriverMasksTo) {
    EXPECT_EQ(abi::working_depth(3072), 1024U);
    EXPECT_EQ(abi::working_depth(1536), 512U);
}

TEST(Doorbells, ReportEachRungHandleOnceAndWakeOnce) {
    const SparseArray<abi::Doorbells> memory{1};
    abi::Doorbells& doorbells = memory[0];
    const std::multiset<u32> rung{1, 63, 64, 4095, 4096, 20'000, abi::limits::qps - 1};
    doorbells.set_asleep(true);
    EXPECT_TRUE(doorbells.ring(1));
    for (const u32 handle : rung) EXPECT_FALSE(doorbells.ring(handle));
    std::multiset<u32> heard;
    doorbells.drain([&heard](u32 handle) { heard.insert(handle); });
    EXPECT_EQ(heard, rung);
    EXPECT_FALSE(doorbells.rung());
}

}  // namespace pvroce::test
