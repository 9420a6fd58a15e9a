#include "emu/base/event_pipe.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>

#include <numeric>

#include "emu/abi/limits.hpp"
#include "tests/unit/base/system_calls.hpp"

namespace pvroce::test {

class EventPipeTest : public testing::Test {
public:
    // Several times what a pipe holds.
    static constexpr u64 many = 30'000;

    [[nodiscard]] bool is_readable() const {
        pollfd state{client.get(), POLLIN, 0};
        return poll(&state, 1, 0) == 1;
    }

    // The loop runs whenever the pipe is empty, and so refills it.
    [[nodiscard]] std::vector<u64> take(std::size_t count) const {
        EventLoop::Timer limit{*loop, [] { throw std::runtime_error{"an event is missing"}; }};
        limit.start(std::chrono::seconds{20});
        std::vector<u64> events(count);
        for (u64& event : events) {
            loop->run_until([this] { return is_readable(); });
            EXPECT_EQ(read(client.get(), &event, sizeof event), 8);
        }
        return events;
    }

    std::unique_ptr<EventLoop> loop = EventLoop::create().value();
    Fd client;
    u64 lost = 0;
    std::shared_ptr<EventPipe> pipe = EventPipe::create(*loop, client, [this] { ++lost; }).value();
};

TEST_F(EventPipeTest, WithdrawingKeepsTheRestInOrderAndSparesALaterEventOfTheSameValue) {
    std::vector<u64> expected;
    for (u64 count = 0; count < many; ++count) {
        pipe->push(count % 100);
        if (count % 100 != 7 && count % 100 != 50) expected.push_back(count % 100);
    }
    pipe->withdraw({50, 7});
    pipe->push(expected.emplace_back(7));
    EXPECT_EQ(take(expected.size()), expected);
    EXPECT_FALSE(is_readable());
}

TEST_F(EventPipeTest, AWithdrawalCostsAFewSystemCallsAndLeavesItReadableOnlyWhileAnEventIsLeft) {
    for (u64 event = 0; event < many; ++event) pipe->push(event);
    const u64 before = reads_and_writes();
    for (u64 first = 0; first < many; first += 100) {
        ASSERT_TRUE(is_readable());
        std::vector<u64> events(100);
        std::iota(events.begin(), events.end(), first);
        pipe->withdraw(events);
        ASSERT_LE(reads_and_writes() - before, 10 * (first / 100 + 1));
    }
    EXPECT_FALSE(is_readable());
}

TEST_F(EventPipeTest, OnlyEventsBeyondTheBacklogAreLostAndEachIsCounted) {
    const u64 room = abi::limits::event_backlog + static_cast<u64>(fcntl(client.get(), F_GETPIPE_SZ)) / sizeof(u64);
    for (u64 event = 0; event < room + 5; ++event) pipe->push(event);
    EXPECT_EQ(lost, 5);
}

}  // namespace pvroce::test
