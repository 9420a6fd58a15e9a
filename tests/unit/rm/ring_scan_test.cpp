// Mapped doorbells: the core finds posts by itself, and notifies of entries that lie unread.
#include "tests/support/rig.hpp"

namespace pvroce::test {

struct MappedDoorbells : testing::Test, Rig {
    MappedDoorbells() { connect(sender, receiver); }

    void write(u32 count) {
        for (; count != 0; --count) sender.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, {}), {});
        settle();
    }
    // The notifications that come while the core keeps looking.
    std::size_t notifications_within(Duration time) {
        for (const Time end = now + time; now < end;) pass(4us);
        return guest.notifications().size();
    }

    Node guest{*this, 3, true};
    End sender{guest, {}};
    End receiver{b, {}};
};

TEST_F(MappedDoorbells, EntriesThatLieUnreadAreAnnouncedOnce) {
    write(3);
    EXPECT_EQ(notifications_within(20us), 1U);
    EXPECT_EQ(notifications_within(5ms), 0U);
    EXPECT_EQ(guest.device.counters.doorbell_messages, 0U);
}

TEST_F(MappedDoorbells, AProgramThatReadsOnlySomeIsWokenAgain) {
    write(3);
    EXPECT_EQ(notifications_within(1ms), 1U);
    ASSERT_TRUE(sender.cq.poll());
    sender.cq.ring.publish_head();
    EXPECT_EQ(notifications_within(1ms), 1U);
}

TEST_F(MappedDoorbells, AProgramThatPollsIsLeftAloneUntilItStops) {
    for (u32 round = 0; round < 100; ++round) {
        write(1);
        EXPECT_EQ(sender.statuses(), Statuses{success});
        EXPECT_EQ(notifications_within(100us), 0U);
    }
    write(1);
    EXPECT_EQ(notifications_within(2100us), 1U);
}

TEST_F(MappedDoorbells, AnImpossibleIndexFailsItsQpAndLetsTheCoreRest) {
    sender.qp.sq.producer().store(~0U);
    sender.qp.rq.producer().store(~0U);
    settle();
    EXPECT_EQ(sender.state(), abi::QpState::error);
    EXPECT_EQ(guest.errors(Cause::bad_ring_index), 1U);
}

}  // namespace pvroce::test
