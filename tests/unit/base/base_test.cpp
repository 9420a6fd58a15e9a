#include <fcntl.h>
#include <gtest/gtest.h>

#include <thread>

#include "emu/base/address.hpp"
#include "emu/base/combining_mutex.hpp"
#include "emu/base/fail.hpp"
#include "emu/base/fd.hpp"
#include "emu/base/rate_limit.hpp"
#include "emu/base/text.hpp"

namespace pvroce::test {

TEST(Psn, OrdersAcrossTheWrap) {
    EXPECT_EQ(Psn{0xffffff} + 2, Psn{1});
    EXPECT_EQ(Psn{1} - Psn{0xfffffe}, 3);
    EXPECT_EQ(Psn{0xfffffe} - Psn{1}, -3);
    EXPECT_LT(Psn{0xffffff}, Psn{0});
    EXPECT_EQ(Psn{0}.previous(), Psn{0xffffff});
}

TEST(Contains, NeverOverflows) {
    constexpr u64 top = ~u64{0};
    EXPECT_TRUE(contains(100, 10, 109, 1));
    EXPECT_FALSE(contains(100, 10, 110, 1));
    EXPECT_FALSE(contains(100, 10, 99, 1));
    EXPECT_FALSE(contains(100, 10, 105, top));
    EXPECT_FALSE(contains(100, 10, top, 102));
    EXPECT_TRUE(contains(top - 9, 10, top, 1));
}

TEST(Prefix, HoldsOnlyItsOwnAddresses) {
    const auto holds = [](const char* prefix, const char* address) {
        return Prefix::parse(prefix).value().holds(Gid::parse(address).value());
    };
    EXPECT_TRUE(holds("192.0.2.128/25", "192.0.2.255"));
    EXPECT_FALSE(holds("192.0.2.128/25", "192.0.2.127"));
    EXPECT_FALSE(holds("0.0.0.0/0", "2001:db8::1"));
    EXPECT_TRUE(holds("2001:db8::1", "2001:db8::1"));
    EXPECT_FALSE(holds("2001:db8::1", "2001:db8::2"));
    for (const char* bad : {"", "192.0.2.1/33", "192.0.2.1/", "192.0.2.1/8/8", "host"})
        EXPECT_FALSE(Prefix::parse(bad)) << bad;
}

TEST(Text, ControlCharactersAreSpeltOut) { EXPECT_EQ(printable("a\nb\x1b[0m"), "a\\x0ab\\x1b[0m"); }

TEST(Cause, EveryExplanationFormats) {
    for (std::size_t index = 0; index < causes.size(); ++index) {
        EXPECT_EQ(explain({static_cast<Cause>(index), {1, 2, 3, 4}}).find('{'), std::string::npos);
    }
}

TEST(RateLimit, AllowsABurstAndThenATrickle) {
    RateLimit limit;
    const auto allowed_at = [&limit](Duration time) {
        int count = 0;
        for (int i = 0; i < 100; ++i) count += limit.allow(Time{time}) ? 1 : 0;
        return count;
    };
    EXPECT_EQ(allowed_at(std::chrono::seconds{0}), 20);
    EXPECT_EQ(allowed_at(std::chrono::seconds{1}), 2);
}

TEST(CombiningMutex, ASubmitterDoesNotWaitAndTheHolderConsumesItsItemsInOrder) {
    std::vector<int> consumed;
    CombiningMutex<int> mutex{[&consumed](int item) { consumed.push_back(item); }};
    mutex.submit(1);
    {
        const std::lock_guard lock{mutex};
        std::thread{[&mutex] {
            for (const int item : {2, 3, 4}) mutex.submit(item);
        }}.join();
        EXPECT_EQ(consumed, std::vector{1});
    }
    EXPECT_EQ(consumed, (std::vector{1, 2, 3, 4}));
}

TEST(CombiningMutex, NoItemIsLeftBehindByThreadsThatRace) {
    constexpr int count = 50'000;
    std::array<int, 3> next{};
    CombiningMutex<std::pair<int, int>> mutex{[&next](std::pair<int, int> item) {
        if (item.second == next.at(item.first)) ++next.at(item.first);
    }};
    {
        const auto submit_all = [&mutex](int thread) {
            for (int number = 0; number < count; ++number) mutex.submit({thread, number});
        };
        const std::array threads{std::jthread{submit_all, 0}, std::jthread{submit_all, 1}, std::jthread{submit_all, 2}};
    }
    EXPECT_EQ(next, (std::array{count, count, count}));
}

}  // namespace pvroce::test
