// What a responder does with late copies, with requests that it must refuse, and once it has failed.
#include "tests/support/rig.hpp"

namespace pvroce::test {

struct Rules : Pair {
    void post_read(const Buffer& from, u32 size) {
        client.send(rdma(PVRDMA_WR_RDMA_READ, from.address(), from.key), {client.buffer.sge(0, size)});
    }
    void post_add() {
        client.send(atomic(PVRDMA_WR_ATOMIC_FETCH_AND_ADD, server.buffer.address(), server.buffer.key, 1),
                    {client.buffer.sge(0, 8)});
    }
    roce::QueuePair& responder() { return *b.adapter.find(server.qp.number); }
};

TEST_F(Rules, ALateCopyOfAReadHarmsNothingOnceItsMrHasGone) {
    connect(client, server);
    const Buffer lent = b.driver.make_buffer(3 * mtu);
    post_read(lent, 3 * mtu);
    settle();
    b.driver.command(abi::DestroyMr{lent.handle});
    b.sent.clear();
    deliver(a.sent.at(0).bytes);
    EXPECT_EQ(b.sent.size(), 0U);
    EXPECT_EQ(b.events(), Events{});
    post_read(server.buffer, 8);
    settle();
    EXPECT_EQ(client.statuses(), Statuses(2, success));
}

TEST_F(Rules, ARepeatedAtomicIsNotTakenForOneWithTheSamePsnAWrapEarlier) {
    connect(client, server);
    post_add();
    settle();
    // As after 2^24 more packets.
    responder().responder.epsn = Psn{first_psn};
    for (int copy = 0; copy < 2; ++copy) deliver(a.sent.at(0).bytes);
    ASSERT_EQ(b.sent.size(), 3U);
    EXPECT_EQ(b.sent[1].headers.operand, 1U);
    EXPECT_EQ(b.sent[2].headers.operand, 1U);
}

TEST_F(Rules, NoMemoryIsReadOnceTheQpHasBeenPutInTheErrorState) {
    connect(client, server);
    server.expect(1, {});
    link = [](const Frame&) { return false; };
    client.send(request(PVRDMA_WR_SEND), {});
    post_read(server.buffer, 8 * mtu);
    settle();
    for (const Frame& frame : a.sent) receive(frame.bytes);
    engine.end_receiving();
    b.set_state(server.qp, abi::QpState::error);
    link = [](const Frame&) { return true; };
    settle();
    EXPECT_EQ(operations(b.sent), Operations{Operation::acknowledge});
    // The SEND did arrive.
    EXPECT_EQ(client.statuses(), Statuses{success});
}

TEST_F(Rules, AReadBeforeARefusedRequestIsStillAnswered) {
    connect(client, server);
    post_read(server.buffer, 8 * mtu);
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, Key{1}), {client.buffer.sge(0, 8)});
    settle();
    EXPECT_EQ(client.statuses(), (Statuses{success, PVRDMA_WC_REM_ACCESS_ERR}));
}

struct NoResponderResources : Rules, testing::WithParamInterface<bool> {};
INSTANTIATE_TEST_SUITE_P(, NoResponderResources, testing::Bool());

TEST_P(NoResponderResources, ServeNoReadOrAtomic) {
    connect(client, server, [](abi::QpAttributes& attributes) { attributes.max_dest_rd_atomic = 0; });
    GetParam() ? post_read(server.buffer, 8) : post_add();
    settle();
    EXPECT_EQ(client.statuses(), Statuses{PVRDMA_WC_REM_INV_REQ_ERR});
    EXPECT_EQ(server.read(0, 8), Data(8, 0));
}

TEST_F(Rules, ARefusedWriteWithImmediateDataFailsItsReceive) {
    connect(client, server);
    for (u64 id = 0; id < 2; ++id) server.expect(id, {});
    client.send(rdma(PVRDMA_WR_RDMA_WRITE_WITH_IMM, server.buffer.address(), Key{1}), {client.buffer.sge(0, 8)});
    settle();
    EXPECT_EQ(client.statuses(), Statuses{PVRDMA_WC_REM_ACCESS_ERR});
    EXPECT_EQ(server.statuses(), (Statuses{PVRDMA_WC_LOC_ACCESS_ERR, flushed}));
}

TEST_F(Rules, AWordThatIsSplitBetweenTwoPacketsWaitsForItsOtherHalf) {
    connect(client, server);
    const Data data = pattern(mtu + 4, 1);
    client.write(0, data);
    link = [](const Frame& frame) { return frame.operation() != Operation::write_last; };
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(4), server.buffer.key),
                {client.buffer.sge(0, mtu + 4)});
    settle();
    EXPECT_EQ(server.read(4, mtu - 4), copy_of(ConstBytes{data}.first(mtu - 4)));
    EXPECT_EQ(server.read(mtu, 8), Data(8, 0));
    deliver(a.sent.at(1).bytes);
    EXPECT_EQ(server.read(4, mtu + 4), data);
}

struct LongFlush : testing::Test, Rig {
    static constexpr u32 depth = 4096;

    void fill_queues() {
        for (u32 id = 0; id < depth; ++id) {
            end.send(request(PVRDMA_WR_SEND, id), {});
            end.expect(depth + id, {});
        }
    }

    End end{a, {.depth = depth}};
};

TEST_F(LongFlush, TakesManyTurnsAndKeepsItsOrder) {
    a.set_state(end.qp, abi::QpState::error);
    settle();
    fill_queues();
    for (u64 next = 0; next < u64{2} * depth;) {
        begin_turn();
        (void)transmit();
        engine.end_turn();
        const std::vector<abi::Cqe> entries = end.completions();
        ASSERT_GT(entries.size(), 0U);
        ASSERT_LE(entries.size(), roce::tunables::burst);
        for (const abi::Cqe& entry : entries) ASSERT_EQ(entry.wr_id, next++);
    }
}

TEST_F(LongFlush, IsOverWhenTheModifyReturns) {
    fill_queues();
    a.set_state(end.qp, abi::QpState::error);
    EXPECT_EQ(end.statuses(), Statuses(2 * depth, flushed));
}

TEST_F(Rules, AGuestSendsNothingFromAGidThatItHasUnboundUntilItBindsItAgain) {
    connect(client, server);
    const Gid own = a.address(0);
    a.driver.command(abi::UnbindGid{0});
    post_read(server.buffer, 8);
    server.send(rdma(PVRDMA_WR_RDMA_READ, client.buffer.address(), client.buffer.key), {server.buffer.sge(8, 8)});
    pass(100ms);
    EXPECT_EQ(a.sent.size(), 0U);
    EXPECT_EQ(a.errors(Cause::bad_gid), 1U);
    a.driver.bind(0, own);
    pass(1s);
    EXPECT_EQ(client.statuses(), Statuses{success});
    EXPECT_EQ(server.statuses(), Statuses{success});
}

}  // namespace pvroce::test
