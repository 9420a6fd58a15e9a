// Key, PD, access and bounds checks.
#include "tests/support/rig.hpp"

namespace pvroce::test {

struct RemoteRange : Connected {
    // Checks the status, and that a refused request changes no byte on either side.
    void attempt(u32 opcode, u64 address, Key key, u32 length, u32 expected) {
        client.write(0, pattern(length, 1));
        const Data before = copy_of(server.buffer.bytes);
        client.send(rdma(opcode, address, key), {client.buffer.sge(0, length)});
        settle();
        EXPECT_EQ(client.statuses(), Statuses{expected});
        if (expected == success) return;
        EXPECT_EQ(copy_of(server.buffer.bytes), before);
        EXPECT_EQ(client.read(0, length), pattern(length, 1));
        EXPECT_EQ(b.events(), Events{abi::Event::qp_access_error});
    }

    const u64 end = server.buffer.address(server.buffer.bytes.size());
};

struct RemoteRangeByOpcode : RemoteRange, testing::WithParamInterface<u32> {};
INSTANTIATE_TEST_SUITE_P(, RemoteRangeByOpcode, testing::Values(PVRDMA_WR_RDMA_WRITE, PVRDMA_WR_RDMA_READ));

TEST_P(RemoteRangeByOpcode, TheLastByteWorks) {
    attempt(GetParam(), end - 1, server.buffer.key, 1, success);
    EXPECT_EQ(server.buffer.bytes.back(), client.buffer.bytes[0]);
}

TEST_P(RemoteRangeByOpcode, OnePastTheEndFails) {
    attempt(GetParam(), end - 3000, server.buffer.key, 3001, PVRDMA_WC_REM_ACCESS_ERR);
    EXPECT_EQ(b.errors(Cause::out_of_bounds), 1U);
}

TEST_P(RemoteRangeByOpcode, ARangeThatWrapsFails) {
    attempt(GetParam(), ~u64{0} - 3, server.buffer.key, 8, PVRDMA_WC_REM_ACCESS_ERR);
}

TEST_P(RemoteRangeByOpcode, ADeregisteredKeyFailsThoughItsSlotIsReused) {
    b.driver.command(abi::DestroyMr{server.buffer.handle});
    const Buffer next = b.driver.make_buffer(64);
    attempt(GetParam(), next.address(), server.buffer.key, 8, PVRDMA_WC_REM_ACCESS_ERR);
    EXPECT_EQ(b.errors(Cause::bad_key), 1U);
}

TEST_P(RemoteRangeByOpcode, AnotherPdsKeyFails) {
    b.driver.pd = b.driver.command(abi::CreatePd{}).handle;
    const Buffer foreign = b.driver.make_buffer(64);
    attempt(GetParam(), foreign.address(), foreign.key, 8, PVRDMA_WC_REM_ACCESS_ERR);
    EXPECT_EQ(b.errors(Cause::wrong_pd), 1U);
}

TEST_P(RemoteRangeByOpcode, AnMrWithoutRemoteAccessFails) {
    const Buffer closed = b.driver.make_buffer(64, abi::access::local_write);
    attempt(GetParam(), closed.address(), closed.key, 8, PVRDMA_WC_REM_ACCESS_ERR);
    EXPECT_EQ(b.errors(Cause::access_denied), 1U);
}

TEST_F(Connected, ABadLocalKeyFailsInItsTurn) {
    const Key key = server.buffer.key;
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(), key), {client.buffer.sge(0, 8)});
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(), key),
                {{client.buffer.address(), 8, raw(client.buffer.key) + 1}});
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(), key), {client.buffer.sge(0, 8)});
    settle();
    EXPECT_EQ(client.statuses(), (Statuses{success, PVRDMA_WC_LOC_PROT_ERR, flushed}));
    EXPECT_EQ(a.errors(Cause::bad_key), 1U);
    EXPECT_EQ(a.sent.size(), 1U);
}

TEST_F(Connected, AReceiveNeedsLocalWriteAccess) {
    const Buffer read_only = b.driver.make_buffer(64, 0);
    client.write(0, pattern(8, 1));
    server.expect(1, {read_only.sge(0, 8)});
    client.send(request(PVRDMA_WR_SEND), {client.buffer.sge(0, 8)});
    settle();
    EXPECT_EQ(server.statuses(), Statuses{PVRDMA_WC_LOC_PROT_ERR});
    EXPECT_EQ(client.statuses(), Statuses{PVRDMA_WC_REM_OP_ERR});
    EXPECT_EQ(copy_of(read_only.bytes), Data(64));
}

TEST_F(Connected, TheDmaMrTakesPhysicalAddressesInsideRam) {
    const Key dma = a.driver
                        .command(abi::CreateMr{
                            .pd = a.driver.pd, .access = abi::access::local_write, .flags = abi::CreateMr::physical})
                        .lkey;
    const GuestAddress page = a.driver.allocate(page_size).start;
    std::ranges::copy(pattern(100, 3), a.driver.at(page));
    const auto write = rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(), server.buffer.key);
    client.send(write, {{raw(page), 100, raw(dma)}});
    client.send(write, {{u64{1} << 40, 100, raw(dma)}});
    settle();
    EXPECT_EQ(client.statuses(), (Statuses{success, PVRDMA_WC_LOC_PROT_ERR}));
    EXPECT_EQ(server.read(0, 100), pattern(100, 3));
}

TEST_F(Connected, FastRegistrationGrantsAccessUntilItIsInvalidated) {
    const Key base =
        b.driver.command(abi::CreateMr{.pd = b.driver.pd, .flags = abi::CreateMr::fast_registration, .pages = 2}).rkey;
    const Key key{raw(base) ^ 0x5a};
    const harness::Pages pages = b.driver.allocate(2 * page_size);
    abi::SendWqe registration = request(PVRDMA_WR_FAST_REG_MR);
    registration.wr.fast_reg = {
        0x7000'0f00, raw(b.driver.directory_of(pages)), 12, 2, 1000, harness::all_access, raw(key), 0};
    server.send(registration, {});
    server.expect(1, {});
    settle();

    client.write(0, pattern(1000, 4));
    abi::SendWqe invalidation = request(PVRDMA_WR_SEND_WITH_INV);
    invalidation.ex.invalidate_rkey = raw(key);
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, 0x7000'0f00, key), {client.buffer.sge(0, 1000)});
    client.send(invalidation, {});
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, 0x7000'0f00, key), {client.buffer.sge(1, 1000)});
    settle();
    EXPECT_EQ(client.statuses(), (Statuses{success, success, PVRDMA_WC_REM_ACCESS_ERR}));
    EXPECT_EQ(copy_of({b.driver.at(pages.start + 0xf00), 1000}), pattern(1000, 4));
    const auto entries = server.completions();
    ASSERT_EQ(entries.size(), 2U);
    EXPECT_EQ(entries[0].opcode, PVRDMA_WC_FAST_REG_MR);
    EXPECT_EQ(entries[1].wc_flags, PVRDMA_WC_WITH_INVALIDATE);
    EXPECT_EQ(entries[1].imm_data, raw(key));
}

}  // namespace pvroce::test
