// Indices and counts that a guest writes into its rings, and the events that come back.
#include "tests/support/rig.hpp"

namespace pvroce::test {

struct BadIndex : Connected, testing::WithParamInterface<u32> {
    // Shows that the device still serves another QP.
    void expect_bystander_works() {
        End one{a, {}};
        End other{b, {}};
        connect(one, other);
        one.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, {}), {});
        settle();
        EXPECT_EQ(one.statuses(), Statuses{success});
    }
};
// The rings have 64 slots.
INSTANTIATE_TEST_SUITE_P(, BadIndex, testing::Values(65, 127, 128, 0xffffffff));

TEST_P(BadIndex, OnASendRingFailsOnlyThatQp) {
    for (u32 slot = 0; slot < client.qp.sq.depth(); ++slot)
        store(client.qp.sq.slot(slot), rdma(PVRDMA_WR_RDMA_WRITE, 0, {}));
    client.qp.sq.producer() = GetParam();
    a.driver.device.write_doorbell(PVRDMA_UAR_QP_OFFSET, client.qp.handle | PVRDMA_UAR_QP_SEND);
    settle();
    EXPECT_TRUE(a.sent.empty());
    EXPECT_EQ(client.statuses(), Statuses{});
    EXPECT_EQ(client.state(), abi::QpState::error);
    EXPECT_EQ(a.events(), Events{abi::Event::qp_fatal});
    EXPECT_EQ(a.errors(Cause::bad_ring_index), 1U);
    expect_bystander_works();
}

TEST_P(BadIndex, OnAReceiveRingFailsOnlyThatQp) {
    server.qp.rq.producer() = GetParam();
    client.send(request(PVRDMA_WR_SEND), {});
    settle();
    EXPECT_EQ(server.statuses(), Statuses{});
    EXPECT_EQ(server.state(), abi::QpState::error);
    EXPECT_EQ(client.statuses(), Statuses{PVRDMA_WC_REM_OP_ERR});
    EXPECT_EQ(b.errors(Cause::bad_ring_index), 1U);
    expect_bystander_works();
}

TEST_F(Connected, IndicesWrapAndFullRingsDifferFromEmptyOnes) {
    const u32 depth = client.qp.sq.depth();
    for (u64 round = 0; round < 5; ++round) {
        for (u32 i = 0; i < depth; ++i) {
            server.expect(round * depth + i, {});
            client.send(request(PVRDMA_WR_SEND), {});
        }
        EXPECT_FALSE(client.qp.sq.has_room());
        settle();
        EXPECT_EQ(client.statuses(), Statuses(depth, success));
        EXPECT_EQ(server.completions().at(depth - 1).wr_id, (round + 1) * depth - 1);
        EXPECT_EQ(client.qp.sq.consumer(), (round + 1) * depth % (2 * depth));
    }
}

// The queues allow 4 SGEs.
struct SgeCount : Pair, testing::WithParamInterface<u32> {
    // Posts as many one-byte SGEs as fit, but claims the count under test.
    template <class Wqe>
    void post(abi::DriverRing& ring, const Wqe& wqe, const Buffer& buffer) {
        harness::enqueue(ring, wqe, Sges(4, buffer.sge(0, 1)));
        store(ring.slot(ring.tail - 1) + offsetof(Wqe, num_sge), GetParam());
        ring.publish_tail();
    }

    void expect_receive(End& receiver, abi::DriverRing& ring) {
        connect(client, receiver);
        post(ring, abi::RecvWqe{}, receiver.buffer);
        client.send(request(PVRDMA_WR_SEND), {client.buffer.sge(0, std::min(GetParam(), 4U))});
        settle();
        EXPECT_EQ(receiver.statuses(), expected);
        EXPECT_EQ(b.errors(Cause::bad_sge_count), GetParam() <= 4 ? 0U : 1U);
    }

    const Statuses expected{GetParam() <= 4 ? success : u32{PVRDMA_WC_LOC_QP_OP_ERR}};
};
INSTANTIATE_TEST_SUITE_P(, SgeCount, testing::Values(0, 4, 5, 0xffffffff));

TEST_P(SgeCount, OnASendQueue) {
    connect(client, server);
    post(client.qp.sq, rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(), server.buffer.key), client.buffer);
    a.driver.ring_send(client.qp);
    settle();
    EXPECT_EQ(client.statuses(), expected);
    EXPECT_EQ(a.errors(Cause::bad_sge_count), GetParam() <= 4 ? 0U : 1U);
}

TEST_P(SgeCount, OnAReceiveQueue) { expect_receive(server, server.qp.rq); }

TEST_P(SgeCount, OnAnSrq) {
    harness::DriverSrq srq = b.driver.make_srq(8, 4);
    End shared{b, {.srq = &srq}};
    expect_receive(shared, srq.ring);
}

struct Notifications : Connected {
    void arm(u32 how) { b.driver.device.write_doorbell(PVRDMA_UAR_CQ_OFFSET, server.cq.handle | how); }

    std::size_t after_a_send(u32 flags = 0, u32 size = 0) {
        server.expect(1, {});
        client.send(request(PVRDMA_WR_SEND, 0, flags), {client.buffer.sge(0, size)});
        settle();
        server.completions();
        return b.notifications().size();
    }
};

TEST_F(Notifications, ComeOnceForEachArm) {
    EXPECT_EQ(after_a_send(), 0U);
    // Further than the ring's 1,024 working slots, and than the 3,072 that it claims.
    for (int i = 0; i < 4000; ++i) {
        arm(PVRDMA_UAR_CQ_ARM);
        ASSERT_EQ(after_a_send(), 1U);
    }
    EXPECT_EQ(after_a_send(), 0U);
    EXPECT_EQ(b.driver.interrupts[raw(abi::Vector::completion)], 4000U);
}

TEST_F(Notifications, SolicitedOnlyArmingWaitsForASolicitedMessageOrAnError) {
    arm(PVRDMA_UAR_CQ_ARM_SOL);
    EXPECT_EQ(after_a_send(), 0U);
    EXPECT_EQ(after_a_send(abi::send_flag::solicited), 1U);
    arm(PVRDMA_UAR_CQ_ARM_SOL);
    EXPECT_EQ(after_a_send(0, 1), 1U);
}

TEST_F(Notifications, WaitWhileTheRingIsFull) {
    for (int i = 0; i < 1030; ++i) b.driver.device.events().notify_cq(server.cq.handle, 0);
    EXPECT_EQ(b.driver.retries_asked, 1U);
    EXPECT_EQ(b.notifications().size(), 1024U);
    b.driver.device.events().retry();
    EXPECT_EQ(b.notifications().size(), 6U);
}

TEST_F(Pair, AnOverrunCqFailsWithItsQpAndKeepsItsEntries) {
    DriverCq small = a.driver.make_cq(2);
    client.qp = a.driver.make_qp(small, small, {});
    client.cq = small;
    connect(client, server);
    for (int i = 0; i < 3; ++i) client.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, {}), {});
    settle();
    EXPECT_EQ(client.statuses(), Statuses(2, success));
    EXPECT_EQ(a.events(), (Events{abi::Event::cq_error, abi::Event::qp_fatal}));
    EXPECT_EQ(a.errors(Cause::cq_overrun), 1U);
}

TEST_F(Pair, AnSrqOutlivesOneOfItsQpsAndWarnsOnceAtItsLimit) {
    harness::DriverSrq srq = b.driver.make_srq(8, 1);
    End failing{b, {.srq = &srq}};
    End surviving{b, {.srq = &srq}};
    End sender{a, {}};
    connect(sender, failing);
    connect(client, surviving);
    for (u64 id = 0; id < 6; ++id) harness::enqueue(srq.ring, abi::RecvWqe{id, 0, 0}, {});
    b.driver.ring_recv(srq);
    b.set_state(failing.qp, abi::QpState::error);
    b.set_state(failing.qp, abi::QpState::error);
    settle();
    EXPECT_EQ(b.events(), Events{abi::Event::last_wqe_reached});
    EXPECT_EQ(failing.statuses(), Statuses{});

    b.driver.command(abi::ModifySrq{srq.handle, abi::srq_mask::limit, {.limit = 4}});
    for (int sent = 1; sent <= 6; ++sent) {
        client.send(request(PVRDMA_WR_SEND), {});
        settle();
        EXPECT_EQ(b.events(), sent == 3 ? Events{abi::Event::srq_limit_reached} : Events{}) << sent;
    }
    EXPECT_EQ(surviving.statuses(), Statuses(6, success));
    EXPECT_EQ(b.driver.command(abi::QuerySrq{srq.handle}).limit, 0U);
}

}  // namespace pvroce::test
