// On-demand paging, completion timestamps and zero-based windows.
#include "tests/verbs/fixture.hpp"

namespace verbs {
namespace {

constexpr int on_demand = all_access | IBV_ACCESS_ON_DEMAND;

size_t resident_pages(const Pages& pages) {
    Data present(pages.size / page);
    require(mincore(pages.data, pages.size, present.data()) == 0, "mincore failed");
    return std::ranges::count_if(present, [](uint8_t state) { return (state & 1) != 0; });
}

uint64_t nanoseconds(clockid_t clock) {
    timespec now{};
    clock_gettime(clock, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace

class Paging : public Loopback {
public:
    Paging() { madvise(sparse.data, sparse.size, MADV_NOHUGEPAGE); }

    int advise(ibv_advise_mr_advice advice, uint32_t key, size_t offset, uint32_t length) const {
        ibv_sge range{address_of(sparse.data) + offset, length, key};
        return ibv_advise_mr(pd.get(), advice, IBV_ADVISE_MR_FLAG_FLUSH, &range, 1);
    }

    Pages sparse{(size_t{16} << 30) / page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE};
};

using Timestamps = Loopback;

TEST_F(Paging, OnlyThePagesThatAreUsedAreBroughtIn) {
    const auto mr = make_mr(sparse.data, sparse.size, on_demand);
    EXPECT_EQ(resident_pages(sparse), 0);
    uint8_t* const far = sparse.data + sparse.size - 2 * page;
    ASSERT_EQ(write_to(address_of(far), mr->rkey, Data(page + 1, 7)), IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(far, page + 1), Data(page + 1, 7));
    EXPECT_EQ(advise(IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, mr->lkey, 0, 8 * page), 0);
    EXPECT_EQ(resident_pages(sparse), 2);
    EXPECT_EQ(advise(IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, mr->lkey, 0, 8 * page), 0);
    EXPECT_EQ(resident_pages(sparse), 10);
}

TEST_F(Paging, BadAdviceIsRefused) {
    const auto mr = make_mr(sparse.data, 4 * page, IBV_ACCESS_ON_DEMAND);
    EXPECT_EQ(advise(IBV_ADVISE_MR_ADVICE_PREFETCH, mr->lkey, 0, 4 * page + 1), EFAULT);
    EXPECT_EQ(advise(IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, mr->lkey, 0, page), EPERM);
    EXPECT_EQ(advise(IBV_ADVISE_MR_ADVICE_PREFETCH, source_mr->lkey, 0, page), ENOENT);
    mprotect(sparse.data, page, PROT_NONE);
    EXPECT_EQ(advise(IBV_ADVISE_MR_ADVICE_PREFETCH, mr->lkey, 0, page), EFAULT);
}

TEST_F(Paging, AnImplicitMrFollowsWhatIsMappedLater) {
    const auto mr = make_mr(nullptr, SIZE_MAX, on_demand);
    EXPECT_EQ(mr->length, SIZE_MAX);
    // Enough rounds for the pair to take the library path.
    for (int round = 0; round < 200; ++round) {
        const Pages from{1};
        const Pages to{1};
        const auto length = static_cast<uint32_t>(round % 2 == 0 ? 16 : page);
        std::fill_n(from.data, length, round);
        expect(server.get(), {{address_of(to.data), length, mr->lkey}});
        post(client.get(), request(IBV_WR_SEND), {{address_of(from.data), length, mr->lkey}});
        ASSERT_EQ(await(server_cq.get()).status, IBV_WC_SUCCESS);
        ASSERT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
        ASSERT_EQ(bytes(to.data, length), Data(length, round));
    }
}

TEST_F(Paging, ASmallSendFromAPageThatWasNeverMappedFailsWithoutACrash) {
    const Pages hole{1, PROT_NONE};
    const auto mr = make_mr(nullptr, SIZE_MAX, on_demand);
    post(client.get(), request(IBV_WR_RDMA_WRITE, address_of(target.data), target_mr->rkey),
         {{address_of(hole.data), 8, mr->lkey}});
    EXPECT_EQ(await(client_cq.get()).status, IBV_WC_LOC_PROT_ERR);
}

TEST_F(Paging, AWindowOfType1CanBeZeroBased) {
    const auto window = own(ibv_alloc_mw(pd.get(), IBV_MW_TYPE_1), ibv_dealloc_mw);
    ibv_mw_bind binding{
        0,
        IBV_SEND_SIGNALED,
        {target_mr.get(), address_of(target.data) + page, page, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED}};
    ASSERT_EQ(ibv_bind_mw(server.get(), window.get(), &binding), 0);
    ASSERT_EQ(await(server_cq.get()).status, IBV_WC_SUCCESS);
    ASSERT_EQ(write_to(8, window->rkey, {1, 2, 3}), IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(target.data + page + 8, 3), (Data{1, 2, 3}));
    EXPECT_EQ(write_to(page - 2, window->rkey, {1, 2, 3}), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Timestamps, ACompletionHasTheTimeAtWhichItWasMade) {
    ibv_cq_init_attr_ex shape{8, nullptr, nullptr, 0,
                              IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
    ibv_cq_ex* const stamped = ibv_create_cq_ex(context.get(), &shape);
    const auto cq = own(ibv_cq_ex_to_cq(stamped), ibv_destroy_cq);
    const auto sender = make_qp(cq.get());
    const auto receiver = make_qp(server_cq.get());
    connect(sender.get(), receiver.get());
    const auto device_clock = [this] {
        ibv_values_ex values{IBV_VALUES_MASK_RAW_CLOCK};
        require(ibv_query_rt_values_ex(context.get(), &values) == 0, "the clock cannot be read");
        return static_cast<uint64_t>(values.raw_clock.tv_sec * 1'000'000'000 + values.raw_clock.tv_nsec);
    };
    for (int round = 0; round < 100; ++round) {
        const uint64_t start = device_clock();
        post(sender.get(), request(IBV_WR_RDMA_WRITE, address_of(target.data), target_mr->rkey),
             {sge(*source_mr, 0, 8)});
        ibv_poll_cq_attr none{};
        while (ibv_start_poll(stamped, &none) != 0) std::this_thread::yield();
        const uint64_t polled = device_clock();
        const uint64_t wall = nanoseconds(CLOCK_REALTIME);
        std::this_thread::sleep_for(100us);
        EXPECT_GE(ibv_wc_read_completion_ts(stamped), start);
        EXPECT_LE(ibv_wc_read_completion_ts(stamped), polled);
        EXPECT_NEAR(ibv_wc_read_completion_wallclock_ns(stamped), wall, 10e9);
        ibv_end_poll(stamped);
    }
}

}  // namespace verbs
