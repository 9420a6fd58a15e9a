// Commands with bad fields, at the limits, and out of order.
#include "tests/support/rig.hpp"

namespace pvroce::test {

namespace limits = abi::limits;

struct Commands : Pair {
    template <class Body>
    int error_of(const Body& body) {
        const u64 interrupts = driver.interrupts[raw(abi::Vector::response)];
        const auto reply = driver.try_command(body);
        const bool awaited = reply && !std::is_same_v<typename Body::Reply, abi::NoReply>;
        EXPECT_EQ(driver.interrupts[raw(abi::Vector::response)], interrupts + (awaited ? 1 : 0));
        return reply ? 0 : reply.error();
    }

    // Gives how many the device accepts before it refuses one for want of room.
    template <class Body>
    u32 create_all(const Body& body) {
        u32 count = 0;
        int error = 0;
        while ((error = error_of(body)) == 0) ++count;
        EXPECT_EQ(error, ENOMEM);
        return count;
    }

    GuestAddress directory_ending_outside_ram(u32 count) {
        std::vector<GuestAddress> pages(count, driver.allocate(page_size).start);
        pages.back() = GuestAddress{u64{1} << 40};
        return driver.directory_of(pages);
    }

    // `with` gives a command for a ring that needs 3 pages.
    template <class With>
    void expect_directory_checked(With with) {
        const GuestAddress good = driver.directory_of(driver.allocate(3 * page_size));
        for (const u32 count : {0U, 1U, 2U, limits::directory_pages + 1, ~0U})
            EXPECT_EQ(error_of(with(good, count)), EFAULT) << count;
        EXPECT_EQ(error_of(with(directory_ending_outside_ram(3), 3)), EFAULT);
        EXPECT_EQ(error_of(with(GuestAddress{u64{1} << 40}, 3)), EFAULT);
        EXPECT_EQ(error_of(with(good + 8, 3)), EFAULT);
        EXPECT_EQ(a.errors(Cause::bad_page_directory), 8U);
        EXPECT_EQ(error_of(with(good, 3)), 0);
    }

    abi::CreateQp small_qp() {
        harness::Pages pages{};
        return driver.describe_qp(client.cq, client.cq, {.depth = 1}, pages);
    }

    harness::GuestDriver& driver = a.driver;
};

TEST_F(Commands, ACqsPageDirectoryIsChecked) {
    expect_directory_checked([](GuestAddress directory, u32 pages) { return abi::CreateCq{directory, 0, 128, pages}; });
}

TEST_F(Commands, AnSrqsPageDirectoryIsChecked) {
    expect_directory_checked([this](GuestAddress directory, u32 pages) {
        return abi::CreateSrq{directory, driver.pd, pages, {256, 1, 0, 0}, 0};
    });
}

TEST_F(Commands, AQpsPageDirectoryIsChecked) {
    // The count has 16 bits, so the limit plus one arrives as 1, and all ones as more than the directory lists.
    expect_directory_checked([this](GuestAddress directory, u32 pages) {
        abi::CreateQp command = small_qp();
        command.directory = directory;
        command.pages = static_cast<u16>(pages);
        return pages > 0xffff && command.pages != 1 ? (command.send_pages = 0xffff, command) : command;
    });
}

TEST_F(Commands, AnEventRingsPageDirectoryIsChecked) {
    for (const auto ring : {&abi::SharedRegion::async_ring, &abi::SharedRegion::notification_ring}) {
        const GuestAddress good = driver.directory_of(driver.allocate(4 * page_size));
        for (const abi::RingPages bad : {abi::RingPages{0, 0, good},
                                         {1, 0, good},
                                         {limits::directory_pages + 1, 0, good},
                                         {~0U, 0, good},
                                         {4, 0, directory_ending_outside_ram(4)}}) {
            auto region = load<abi::SharedRegion>(driver.at(driver.shared_region));
            region.*ring = bad;
            store(driver.at(driver.shared_region), region);
            driver.write(abi::Register::shared_region_high, 0);
            EXPECT_EQ(driver.read(abi::Register::error), EFAULT);
            EXPECT_EQ(error_of(abi::CreatePd{}), ENODEV);
            a.start();
        }
    }
}

TEST_F(Commands, AnMrMustListEveryPageThatItSpans) {
    const GuestAddress directory = driver.directory_of(driver.allocate(2 * page_size));
    EXPECT_EQ(error_of(abi::CreateMr{100, 4096, directory, driver.pd, 0, 0, 1}), EFAULT);
    EXPECT_EQ(error_of(abi::CreateMr{100, 4096, directory, driver.pd, 0, 0, ~0U}), EFAULT);
    EXPECT_EQ(error_of(abi::CreateMr{~u64{0} - 10, 4096, directory, driver.pd, 0, 0, 2}), EINVAL);
    EXPECT_EQ(error_of(abi::CreateMr{100, 4096, directory, driver.pd, abi::access::remote_write, 0, 2}), EINVAL);

    connect(client, server);
    const Buffer unaligned = b.driver.make_buffer(4096, harness::all_access, 100, true);
    client.write(0, pattern(4096, 1));
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, unaligned.address(), unaligned.key), {client.buffer.sge(0, 4096)});
    settle();
    EXPECT_EQ(copy_of(unaligned.bytes), pattern(4096, 1));
}

TEST_F(Commands, CreatesThatFailLateLeaveRoomForTheAdvertisedNumber) {
    const abi::CreateQp qp = small_qp();
    const abi::CreateCq cq{qp.directory, 0, 1, 2};
    const abi::CreateMr mr{0, 1, qp.directory, driver.pd, 0, 0, 1};
    const GuestAddress broken = directory_ending_outside_ram(3);
    const auto altered = [](auto command, auto field, auto value) {
        command.*field = value;
        return command;
    };
    for (int i = 0; i < 10'000; ++i) {
        ASSERT_EQ(error_of(altered(qp, &abi::CreateQp::pd, 999U)), EINVAL);
        ASSERT_EQ(error_of(altered(qp, &abi::CreateQp::recv_cq, 999U)), EINVAL);
        ASSERT_EQ(error_of(altered(qp, &abi::CreateQp::directory, broken)), EFAULT);
        ASSERT_EQ(error_of(abi::CreateCq{broken, 0, 128, 3}), EFAULT);
        ASSERT_EQ(error_of(altered(mr, &abi::CreateMr::pd, 999U)), EINVAL);
    }
    // The fixture has made one of each already.
    EXPECT_EQ(create_all(qp), 32'768U);
    EXPECT_EQ(create_all(cq), 32'768U);
    EXPECT_EQ(create_all(mr), 262'144U);
    EXPECT_EQ(create_all(abi::CreatePd{}), 32'768U);
    EXPECT_EQ(create_all(abi::CreateContext{}), 1'023U);
    EXPECT_EQ(create_all(abi::CreateSrq{qp.directory, driver.pd, 2, {1, 1, 0, 0}, 0}), limits::srqs - 1);
}

TEST_F(Commands, TheLargestQueuesAndMrWorkAndNoLarger) {
    End deep{a, {.depth = 16'384, .sges = 16}};
    connect(deep, server);
    const Buffer huge = b.driver.make_buffer(u64{1} << 30);
    deep.write(0, pattern(16, 1));
    Sges sges;
    for (u32 i = 0; i < 16; ++i) sges.push_back(deep.buffer.sge(i, 1));
    for (u32 i = 0; i < 16'384; ++i)
        deep.send(rdma(PVRDMA_WR_RDMA_WRITE, huge.address(huge.bytes.size() - 16), huge.key), sges);
    settle();
    EXPECT_EQ(deep.statuses(), Statuses(16'384, success));
    EXPECT_EQ(copy_of(huge.bytes.last(16)), pattern(16, 1));

    harness::Pages pages{};
    EXPECT_EQ(error_of(driver.describe_qp(client.cq, client.cq, {.depth = 32'768}, pages)), EINVAL);
    EXPECT_EQ(error_of(driver.describe_qp(client.cq, client.cq, {.sges = 17}, pages)), EINVAL);
    EXPECT_EQ(error_of(abi::CreateMr{0, (u64{1} << 30) + 1, {}, driver.pd, 0, 0, limits::directory_pages}), EINVAL);
}

TEST_F(Commands, PageListsAreChargedToTheClient) {
    const GuestAddress directory = driver.directory_of(std::vector(limits::directory_pages, GuestAddress{page_size}));
    constexpr u64 allowance = u64{16} << 20;
    rm::Device device{"small", {}, wire::largest_path_mtu};
    roce::Adapter adapter{device, *this, engines};
    const pvrdma::GuestSetup setup{{device, adapter, *this}, claims, 0, wire::no_vlan, {.memory = allowance}};
    pvrdma::GuestSession session{setup, driver.device.ram(), driver.device.events()};
    abi::Response response{};
    ASSERT_TRUE(session.execute(abi::Request::of(abi::CreatePd{}), response));
    const abi::CreateMr mr{0, limits::guest_mr_bytes, directory, 1, 0, 0, limits::directory_pages};
    for (int i = 0; i < 7; ++i) ASSERT_TRUE(session.run(mr));
    EXPECT_EQ(session.run(mr).error().code, ENOMEM);
    ASSERT_TRUE(session.execute(abi::Request::of(abi::DestroyMr{1}), response));
    EXPECT_TRUE(session.run(mr));
}

TEST_F(Commands, AllGidSlotsWorkAndEachGidHasOneOwner) {
    const auto bind = [](u32 index, const Gid& address) {
        return abi::BindGid{0, 0, index, address, abi::BindGid::roce_v2};
    };
    EXPECT_EQ(error_of(bind(3, b.address(0))), EADDRINUSE);
    for (u32 index = 3; index < 255; ++index)
        EXPECT_EQ(error_of(bind(index, gid(fmt::format("198.51.100.{}", index)))), 0);
    EXPECT_EQ(error_of(bind(255, gid("203.0.113.1"))), EINVAL);
    EXPECT_EQ(error_of(bind(3, gid("203.0.113.1"))), EINVAL);
    EXPECT_FALSE(b.driver.try_command(bind(3, gid("198.51.100.3"))));
    EXPECT_EQ(error_of(abi::UnbindGid{3, {}}), 0);
    EXPECT_TRUE(b.driver.try_command(bind(3, gid("198.51.100.3"))));
}

TEST_F(Commands, ReservedAddressesAreForTheirVmAlone) {
    claims.reserve(b.device, {Prefix::parse("203.0.113.0/24").value()});
    EXPECT_FALSE(claims.claim(a.device, gid("203.0.113.7")));
    EXPECT_TRUE(claims.claim(b.device, gid("203.0.113.7")));
    EXPECT_FALSE(claims.claim(b.device, gid("198.51.100.1")));
    EXPECT_TRUE(claims.claim(b.device, gid("fe80::77")));
}

TEST_F(Commands, ObjectsInUseAndUnknownHandlesAreRefused) {
    EXPECT_EQ(error_of(abi::DestroyCq{client.cq.handle}), EBUSY);
    EXPECT_EQ(error_of(abi::DestroyPd{driver.pd}), EBUSY);
    for (const u32 handle : {0U, 77U, 0x10001U, ~0U}) {
        EXPECT_EQ(error_of(abi::DestroyQp{handle}), EINVAL);
        EXPECT_EQ(error_of(abi::DestroyMr{handle}), EINVAL);
        EXPECT_EQ(error_of(abi::QuerySrq{handle}), EINVAL);
    }
    EXPECT_EQ(a.errors(Cause::bad_handle), 12U);
    EXPECT_EQ(error_of(abi::HandleCommand<abi::Command::resize_cq, abi::EmptyReply>{1}), EOPNOTSUPP);
    EXPECT_EQ(error_of(abi::HandleCommand<abi::Command{999}, abi::EmptyReply>{1}), EINVAL);
    EXPECT_EQ(error_of(abi::DestroyQp{client.qp.handle}), 0);
    EXPECT_EQ(error_of(abi::DestroyCq{client.cq.handle}), 0);
    EXPECT_EQ(error_of(abi::DestroyMr{client.buffer.handle}), 0);
    EXPECT_EQ(error_of(abi::DestroyPd{driver.pd}), 0);
}

}  // namespace pvroce::test
