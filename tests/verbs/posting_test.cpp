// When the library reads a buffer, and which calls may be made inside which.
#include <sys/shm.h>

#include <functional>
#include <future>

#include "tests/verbs/fixture.hpp"

namespace verbs {

struct Posting : Loopback {
    // Too short for the map mode to move, so it is copied in both.
    static constexpr size_t small = 32;

    [[nodiscard]] ibv_qp_ex* start_batch() const {
        ibv_qp_ex* const qp = ibv_qp_to_qp_ex(client.get());
        ibv_wr_start(qp);
        qp->wr_flags = IBV_SEND_SIGNALED;
        return qp;
    }

    void add_write(ibv_qp_ex* qp, const ibv_sge& from, size_t offset) const {
        ibv_wr_rdma_write(qp, target_mr->rkey, address_of(target.data + offset));
        ibv_wr_set_sge(qp, from.lkey, from.addr, from.length);
    }

    [[nodiscard]] ibv_wc_status write_from(const ibv_sge& from) const {
        post(client.get(), request(IBV_WR_RDMA_WRITE, address_of(target.data), target_mr->rkey), {from});
        return await(client_cq.get()).status;
    }

    void reconnect() const {
        for (ibv_qp* const qp : {client.get(), server.get()}) move_to(qp, IBV_QPS_RESET);
        connect(client.get(), server.get());
    }

    [[nodiscard]] ibv_mw_bind_info window_range() const {
        return {target_mr.get(), address_of(target.data), page, IBV_ACCESS_REMOTE_WRITE};
    }

    // The window is bound on the client, so it is the server that writes through it.
    [[nodiscard]] ibv_wc_status write_through(const ibv_mw& window) const {
        post(server.get(), request(IBV_WR_RDMA_WRITE, address_of(target.data), window.rkey), {sge(*source_mr, 0, 8)});
        return await(server_cq.get()).status;
    }
};

TEST_F(Posting, ABufferIsReadAtTheEndOfItsBatchUnlessItIsInline) {
    Data buffer = pattern(small, 1);
    const auto mr = make_mr(buffer.data(), small);
    const ibv_sge whole = sge(*mr, 0, small);
    ibv_qp_ex* const qp = start_batch();
    add_write(qp, whole, 0);
    ibv_wr_rdma_write(qp, target_mr->rkey, address_of(target.data + 100));
    ibv_wr_set_sge_list(qp, 1, &whole);
    ibv_wr_rdma_write(qp, target_mr->rkey, address_of(target.data + 200));
    ibv_wr_set_inline_data(qp, buffer.data(), small);
    std::ranges::copy(pattern(small, 2), buffer.begin());
    ASSERT_EQ(ibv_wr_complete(qp), 0);
    for (int i = 0; i < 3; ++i) ASSERT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(target.data, small), pattern(small, 2));
    EXPECT_EQ(bytes(target.data + 100, small), pattern(small, 2));
    EXPECT_EQ(bytes(target.data + 200, small), pattern(small, 1));
}

TEST_F(Posting, ABufferThatAReadFillsIsNotTakenAtThePost) {
    Data buffer(small);
    const auto mr = make_mr(buffer.data(), small);
    // The fence is on the WRITE itself, or on a request before it.
    for (const uint32_t between : {0, 1}) {
        std::ranges::copy(pattern(small, between), source.data);
        ibv_qp_ex* const qp = start_batch();
        ibv_wr_rdma_read(qp, source_mr->rkey, address_of(source.data));
        ibv_wr_set_sge(qp, mr->lkey, address_of(buffer.data()), small);
        qp->wr_flags |= IBV_SEND_FENCE;
        if (between != 0) {
            add_write(qp, sge(*source_mr, 0, page), page);
            qp->wr_flags = IBV_SEND_SIGNALED;
        }
        add_write(qp, sge(*mr, 0, small), 0);
        ASSERT_EQ(ibv_wr_complete(qp), 0);
        for (uint32_t i = 0; i < 2 + between; ++i) ASSERT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
        EXPECT_EQ(bytes(target.data, small), pattern(small, between));
    }
}

TEST_F(Posting, ASmallSourceThatIsGoneFailsItsRequest) {
    const Pages elsewhere{1};
    const std::array<std::function<void(uint8_t*)>, 4> ways{
        [](uint8_t* at) { munmap(at, page); }, [](uint8_t* at) { mprotect(at, page, PROT_NONE); },
        [](uint8_t* at) { (void)mmap(at, page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0); },
        [&](uint8_t* at) { mremap(at, page, page, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere.data); }};
    for (const auto& take_away : ways) {
        const Pages pages{3};
        const auto mr = make_mr(pages.data + page - small, 2 * small);
        ASSERT_EQ(write_from(sge(*mr, small, small)), IBV_WC_SUCCESS);
        take_away(pages.data + page);
        EXPECT_EQ(write_from(sge(*mr, 0, small)), IBV_WC_SUCCESS);
        // Only its end is gone.
        EXPECT_EQ(write_from(sge(*mr, small / 2, small)), IBV_WC_LOC_PROT_ERR);
        reconnect();
        ibv_qp_ex* const qp = start_batch();
        add_write(qp, sge(*mr, small, small), 0);
        ASSERT_EQ(ibv_wr_complete(qp), 0);
        EXPECT_EQ(await(client_cq.get()).status, IBV_WC_LOC_PROT_ERR);
        reconnect();
    }
}

TEST_F(Posting, ASmallSourceMayComeBackAndGoAgain) {
    const Pages pages{1};
    const auto mr = make_mr(pages.data, small);
    mprotect(pages.data, page, PROT_NONE);
    mprotect(pages.data, page, PROT_READ);
    EXPECT_EQ(write_from(sge(*mr, 0, small)), IBV_WC_SUCCESS);
    mprotect(pages.data, page, PROT_NONE);
    EXPECT_EQ(write_from(sge(*mr, 0, small)), IBV_WC_LOC_PROT_ERR);
}

TEST_F(Posting, ADetachedSegmentFailsItsRequest) {
    const int segment = shmget(IPC_PRIVATE, 2 * page, 0600);
    ASSERT_GE(segment, 0);
    auto* const start = static_cast<uint8_t*>(shmat(segment, nullptr, 0));
    shmctl(segment, IPC_RMID, nullptr);
    const auto mr = make_mr(start + page, small);
    shmdt(start);
    EXPECT_EQ(write_from(sge(*mr, 0, small)), IBV_WC_LOC_PROT_ERR);
}

TEST_F(Posting, AnyVerbMayBeCalledInsideAnExtendedPoll) {
    ibv_cq_init_attr_ex shape{16, nullptr, channel.get()};
    ibv_cq_ex* const polled = ibv_create_cq_ex(context.get(), &shape);
    const auto cq = own(ibv_cq_ex_to_cq(polled), ibv_destroy_cq);
    const auto qp = make_qp(cq.get());
    auto doomed = make_qp(cq.get());
    for (ibv_qp* const each : {qp.get(), doomed.get()}) {
        bring_up(each, address(gid, 0), each->qp_num);
        move_to(each, IBV_QPS_ERR);
    }
    expect(qp.get(), {}, 1);
    ibv_poll_cq_attr attributes{};
    while (ibv_start_poll(polled, &attributes) == ENOENT) std::this_thread::yield();

    EXPECT_EQ(ibv_req_notify_cq(cq.get(), 0), 0);
    expect(doomed.get(), {}, 2);
    EXPECT_TRUE(readable(channel->fd, 20'000));
    EXPECT_EQ(ibv_resize_cq(cq.get(), 100), 0);
    doomed.reset();
    // Nor does another thread wait for the end of the poll, which may be waiting for that thread.
    std::async(std::launch::async, [&] { move_to(make_qp(cq.get()).get(), IBV_QPS_RESET); }).get();
    EXPECT_EQ(polled->wr_id, 1);
    EXPECT_EQ(ibv_wc_read_qp_num(polled), qp->qp_num);
    EXPECT_EQ(ibv_next_poll(polled), ENOENT);
    ibv_end_poll(polled);
}

TEST_F(Posting, TwoThreadsExtendedPollsTakeTurns) {
    ibv_cq_init_attr_ex shape{16};
    ibv_cq_ex* const polled = ibv_create_cq_ex(context.get(), &shape);
    const auto cq = own(ibv_cq_ex_to_cq(polled), ibv_destroy_cq);
    const auto qp = make_qp(cq.get());
    move_to(qp.get(), IBV_QPS_ERR);
    for (uint64_t id = 0; id < 16; ++id) expect(qp.get(), {}, id);
    const auto take_half = [polled] {
        uint32_t seen = 0;
        for (int i = 0; i < 8; ++i) {
            ibv_poll_cq_attr attributes{};
            while (ibv_start_poll(polled, &attributes) == ENOENT) std::this_thread::yield();
            std::this_thread::sleep_for(1ms);
            seen |= 1U << polled->wr_id;
            ibv_end_poll(polled);
        }
        return seen;
    };
    auto other = std::async(std::launch::async, take_half);
    const uint32_t seen = take_half();
    EXPECT_EQ(seen | other.get(), 0xffff);
}

TEST_F(Posting, AWindowsKeyFollowsAPostedBind) {
    const auto window = own(ibv_alloc_mw(pd.get(), IBV_MW_TYPE_2), ibv_dealloc_mw);
    ibv_send_wr wr = request(IBV_WR_BIND_MW);
    const uint32_t key = ibv_inc_rkey(window->rkey);
    // Only the low byte is the program's to choose.
    wr.bind_mw = {window.get(), key & 0xff, window_range()};
    post(client.get(), wr, {});
    ASSERT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
    EXPECT_EQ(window->rkey, key);
    EXPECT_EQ(write_through(*window), IBV_WC_SUCCESS);
}

TEST_F(Posting, AWindowsKeyFollowsABatchUnlessItIsAborted) {
    const auto window = own(ibv_alloc_mw(pd.get(), IBV_MW_TYPE_2), ibv_dealloc_mw);
    const uint32_t first = window->rkey;
    const ibv_mw_bind_info range = window_range();
    ibv_qp_ex* const qp = start_batch();
    ibv_wr_bind_mw(qp, window.get(), ibv_inc_rkey(first), &range);
    ibv_wr_abort(qp);
    ASSERT_EQ(ibv_wr_complete(start_batch()), 0);
    EXPECT_EQ(window->rkey, first);

    ibv_wr_bind_mw(start_batch(), window.get(), ibv_inc_rkey(first), &range);
    ASSERT_EQ(ibv_wr_complete(qp), 0);
    ASSERT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
    EXPECT_EQ(window->rkey, ibv_inc_rkey(first));
    EXPECT_EQ(write_through(*window), IBV_WC_SUCCESS);
}

}  // namespace verbs
