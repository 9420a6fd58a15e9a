// Runs of short messages, which share a pass for their ICRCs and a look-up for their keys.
#include "tests/support/rig.hpp"

namespace pvroce::test {

struct ShortRun : Connected {
    static constexpr u32 size = 64;

    ShortRun() {
        // The first packet of a connection takes the long way.
        post_write(server.buffer.address(), server.buffer.key);
        settle();
        (void)client.statuses();
        client.write(0, message);
    }

    void post_write(u64 address, Key key, u64 from = 0) {
        client.send(rdma(PVRDMA_WR_RDMA_WRITE, address, key), {client.buffer.sge(from, size)});
    }

    // As the switch does for a peer on the same core.
    void pass_run(const std::function<void(std::span<const roce::TxBatch::Frame>)>& tamper = {}) {
        begin_turn();
        const auto frames = transmit();
        if (tamper) tamper(frames);
        engine.receive(*b.adapter.find(server.qp.number), frames);
        engine.end_receiving();
        engine.end_turn();
    }

    Statuses finish() {
        pass_run();
        settle();
        return client.statuses();
    }

    const Data message = pattern(size, 1);
    static constexpr u32 refused = PVRDMA_WC_REM_ACCESS_ERR;
};

TEST_F(ShortRun, MessagesOfMixedSizesAllArriveAndAreCounted) {
    const Data data = pattern(8192, 2);
    client.write(0, data);
    u64 offset = 0;
    for (const u32 length : {64, 64, 64, 1, 1, 300, 300, 1024, 64, 61, 62, 2000}) {
        client.send(rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(offset), server.buffer.key),
                    {client.buffer.sge(offset, length)});
        offset += length;
    }
    u64 bytes = a.sent.at(0).bytes.size();
    pass_run([&](auto frames) {
        for (const auto& frame : frames) bytes += frame.descriptor.size;
    });
    settle();
    EXPECT_EQ(client.statuses(), Statuses(12, success));
    EXPECT_EQ(server.read(0, offset), client.read(0, offset));
    EXPECT_EQ(a.device.counters.total(&diag::Traffic::tx_packets), 14U);
    EXPECT_EQ(a.device.counters.total(&diag::Traffic::tx_bytes), bytes);
    EXPECT_EQ(b.device.counters.total(&diag::Traffic::rx_bytes), bytes);
    EXPECT_EQ(b.device.counters.total(&diag::Traffic::tx_bytes), 2 * b.sent.at(0).bytes.size());
}

TEST_F(ShortRun, ADamagedPacketInTheMiddleWritesNothing) {
    for (u64 i = 0; i < 3; ++i) post_write(server.buffer.address(i * size), server.buffer.key);
    const Data before = server.read(size, 2 * u64{size});
    pass_run([](auto frames) { frames[1].descriptor.payload().back() ^= 1; });
    EXPECT_EQ(b.errors(Cause::bad_icrc), 1U);
    EXPECT_EQ(server.read(0, size), message);
    EXPECT_EQ(server.read(size, 2 * u64{size}), before);
}

TEST_F(ShortRun, AWritePastTheEndFailsAfterOneWithin) {
    const Buffer small = b.driver.make_buffer(100);
    post_write(small.address(), small.key);
    post_write(small.address(100 - size + 1), small.key);
    EXPECT_EQ(finish(), (Statuses{success, refused}));
    EXPECT_EQ(copy_of(small.bytes.first(size)), message);
}

TEST_F(ShortRun, AWrongKeyFailsAfterTheRightOne) {
    post_write(server.buffer.address(), server.buffer.key);
    post_write(server.buffer.address(), Key{raw(server.buffer.key) ^ 1});
    EXPECT_EQ(finish(), (Statuses{success, refused}));
}

TEST_F(ShortRun, AReceiveBufferIsNotThereforeOpenToWrites) {
    const Buffer closed = b.driver.make_buffer(size, abi::access::local_write);
    server.expect(1, {closed.sge(0, size)});
    client.send(request(PVRDMA_WR_SEND), {client.buffer.sge(0, size)});
    post_write(closed.address(), closed.key, 1);
    EXPECT_EQ(finish(), (Statuses{success, refused}));
    EXPECT_EQ(copy_of(closed.bytes), message);
}

TEST_F(ShortRun, ASourcePastTheEndFailsAfterOneWithin) {
    const u64 last = client.buffer.bytes.size() - size;
    post_write(server.buffer.address(), server.buffer.key, last);
    post_write(server.buffer.address(), server.buffer.key, last + 1);
    EXPECT_EQ(finish(), (Statuses{success, PVRDMA_WC_LOC_PROT_ERR}));
}

TEST_F(ShortRun, ItFollowsScatteredPages) {
    const Buffer scattered = b.driver.make_buffer(3 * page_size, harness::all_access, 0, true);
    const Data data = pattern(4 * size, 3);
    client.write(0, data);
    const u64 start = page_size - 2 * size - 7;
    for (u64 at = 0; at < data.size(); at += size) post_write(scattered.address(start + at), scattered.key, at);
    client.send(rdma(PVRDMA_WR_RDMA_READ, scattered.address(start), scattered.key),
                {client.buffer.sge(1000, 4 * size)});
    EXPECT_EQ(finish(), Statuses(5, success));
    EXPECT_EQ(client.read(1000, data.size()), data);
}

}  // namespace pvroce::test
