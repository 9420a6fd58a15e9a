// Resets, and RAM that goes away while it is in use.
#include "tests/support/rig.hpp"

namespace pvroce::test {

struct Reset : Connected, testing::WithParamInterface<abi::Register> {};
INSTANTIATE_TEST_SUITE_P(, Reset, testing::Values(abi::Register::control, abi::Register::shared_region_high));

TEST_P(Reset, UnderTrafficLeavesACleanDevice) {
    client.write(0, pattern(60'000, 1));
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(), server.buffer.key), {client.buffer.sge(0, 60'000)});
    link = [](const Frame& frame) { return frame.psn() < first_psn + 5; };
    settle();
    b.driver.write(GetParam(), GetParam() == abi::Register::control ? raw(abi::Control::reset) : 0);
    link = [](const Frame&) { return true; };
    EXPECT_EQ(b.device.counters.qps + b.device.counters.cqs + b.device.counters.mrs, 0U);
    EXPECT_EQ(b.device.gids.at(0), nullptr);

    EXPECT_EQ(b.driver.try_command(abi::CreatePd{}).error(), ENODEV);
    for (const u32 offset : {0, 4, 8}) b.driver.device.write_doorbell(offset, ~0U << 29 | 1);
    EXPECT_EQ(b.errors(Cause::device_not_ready), 4U);

    b.start();
    EXPECT_EQ(b.driver.try_command(abi::QueryQp{server.qp.handle}).error(), EINVAL);
    End fresh_server{b, {}};
    End fresh_client{a, {}};
    connect(fresh_client, fresh_server);
    fresh_client.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, {}), {});
    fresh_client.send(rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(), server.buffer.key),
                      {fresh_client.buffer.sge(0, 8)});
    pass(1min);
    EXPECT_EQ(fresh_client.statuses(), (Statuses{success, PVRDMA_WC_REM_ACCESS_ERR}));
    EXPECT_EQ(client.statuses(), Statuses{PVRDMA_WC_RETRY_EXC_ERR});
    EXPECT_EQ(server.read(5 * mtu, 50'000), Data(50'000));
}

TEST_F(Connected, ADoorbellForNothingIsCounted) {
    for (const u32 offset : {0, 4, 8, 12}) {
        for (const u32 handle : {0, 999, 0xffffff}) a.driver.device.write_doorbell(offset, 3U << 30 | handle);
    }
    EXPECT_EQ(a.errors(Cause::bad_doorbell), 12U);
}

struct Unmap : Pair {
    static constexpr GuestAddress second_region{u64{4} << 30};
};

TEST_F(Unmap, OfAnMrStopsAWriteInTheMiddle) {
    connect(client, server);
    b.driver.allocate_from_second_region();
    const Buffer target = b.driver.make_buffer(60'000);
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, target.address(), target.key), {client.buffer.sge(0, 60'000)});
    link = [](const Frame& frame) { return frame.psn() < first_psn + 5; };
    settle();
    b.driver.device.unmap_ram(second_region);
    std::ranges::fill(target.bytes, 0xca);
    link = [](const Frame&) { return true; };
    pass(1s);
    EXPECT_EQ(copy_of(target.bytes), Data(60'000, 0xca));
    EXPECT_EQ(client.statuses(), Statuses{PVRDMA_WC_REM_OP_ERR});
    EXPECT_EQ(server.state(), abi::QpState::error);
}

TEST_F(Unmap, OfACqFailsItsQpAndWritesNothingMore) {
    a.driver.allocate_from_second_region();
    End doomed{a, {}};
    connect(doomed, server);
    link = [](const Frame&) { return false; };
    doomed.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, {}), {});
    settle();
    a.driver.device.unmap_ram(second_region);
    const Bytes rings{a.driver.at(second_region), 32 * page_size};
    std::ranges::fill(rings, 0xca);
    link = [](const Frame&) { return true; };
    pass(1s);
    EXPECT_EQ(doomed.state(), abi::QpState::error);
    EXPECT_EQ(a.events(), (Events{abi::Event::cq_error, abi::Event::qp_fatal}));
    a.set_state(doomed.qp, abi::QpState::reset);
    a.driver.command(abi::DestroyQp{doomed.qp.handle});
    EXPECT_EQ(copy_of(rings), Data(rings.size(), 0xca));
}

}  // namespace pvroce::test
