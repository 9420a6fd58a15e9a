#include <gtest/gtest.h>

#include <random>

#include "client/lazy_array.hpp"
#include "client/verbs/free_ranges.hpp"

namespace pvroce::test {

TEST(FreeRanges, TheSmallestRangeThatFitsIsUsed) {
    client::FreeRanges ranges;
    ranges.give(0, 50);
    ranges.give(100, 10);
    ranges.give(200, 20);
    EXPECT_EQ(ranges.take(51), std::nullopt);
    EXPECT_EQ(ranges.take(11), 200U);
    EXPECT_EQ(ranges.take(10), 100U);
    EXPECT_EQ(ranges.take(9), 211U);
    EXPECT_EQ(ranges.take(1), 0U);
}

TEST(FreeRanges, NothingIsGivenOutTwiceAndAllOfItJoinsUpAgain) {
    constexpr u64 size = 1000;
    client::FreeRanges ranges;
    ranges.give(0, size);
    std::vector<bool> is_taken(size);
    std::vector<std::pair<u64, u64>> taken;
    std::mt19937 random{1};
    const auto give_one_back = [&] {
        std::swap(taken[random() % taken.size()], taken.back());
        const auto [start, length] = taken.back();
        taken.pop_back();
        for (u64 at = start; at < start + length; ++at) is_taken[at] = false;
        return ranges.give(start, length);
    };
    for (int step = 0; step < 5000; ++step) {
        const u64 length = 1 + random() % 40;
        const auto start = ranges.take(length);
        if (!start) {
            give_one_back();
            continue;
        }
        for (u64 at = *start; at < *start + length; ++at) {
            ASSERT_FALSE(is_taken.at(at));
            is_taken[at] = true;
        }
        taken.emplace_back(*start, length);
    }
    while (taken.size() > 1) EXPECT_LT(give_one_back(), size);
    EXPECT_EQ(give_one_back(), size);
}

TEST(LazyArray, OnlyThePartsThatWereMadeExist) {
    client::LazyArray<u64, 5000> array;
    EXPECT_EQ(array.find(4999), nullptr);
    u64* const last = array.make(4999);
    ASSERT_NE(last, nullptr);
    EXPECT_EQ(std::exchange(*last, 7), 0U);
    EXPECT_EQ(array.make(4998), last - 1);
    EXPECT_EQ(*array.find(4999), 7U);
    EXPECT_EQ(array.find(0), nullptr);
    EXPECT_EQ(array.make(5000), nullptr);
    array.clear();
    EXPECT_EQ(array.find(4999), nullptr);
}

}  // namespace pvroce::test
