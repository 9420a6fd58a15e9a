// ATOMIC WRITE and FLUSH.
#include <fcntl.h>

#include <atomic>

#include "tests/verbs/fixture.hpp"

namespace verbs {

struct Placing : Loopback {
    static constexpr uint64_t both_operations = IBV_QP_EX_WITH_ATOMIC_WRITE | flush::send_op;

    [[nodiscard]] ibv_qp* try_qp(ibv_qp_type type, uint64_t operations) const {
        ibv_qp_init_attr_ex shape{nullptr,
                                  client_cq.get(),
                                  client_cq.get(),
                                  nullptr,
                                  {16, 16, 1, 1, 0},
                                  type,
                                  0,
                                  IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                  pd.get()};
        shape.send_ops_flags = operations;
        return ibv_create_qp_ex(context.get(), &shape);
    }

    // A failed request breaks both QPs.
    void reconnect() {
        client = own(try_qp(IBV_QPT_RC, IBV_QP_EX_WITH_RDMA_WRITE | both_operations), ibv_destroy_qp);
        server = make_qp(server_cq.get());
        connect(client.get(), server.get());
    }

    void SetUp() override { reconnect(); }

    template <class Build>
    ibv_wc complete(Build build) const {
        require(post_batch(client.get(), 7, build) == 0, "ibv_wr_complete failed");
        return await(client_cq.get());
    }

    [[nodiscard]] uint64_t at(size_t offset) const { return address_of(target.data + offset); }
};

struct AtomicWrite : Placing {
    [[nodiscard]] ibv_wc_status status_of(uint32_t rkey, uint64_t remote) {
        reconnect();
        const uint64_t ones = ~uint64_t{0};
        return complete([&](ibv_qp_ex* qp) { ibv_wr_atomic_write(qp, rkey, remote, &ones); }).status;
    }

    // Each round WRITEs a record of one repeated byte, and then announces it by an ATOMIC WRITE of 8 such bytes.
    void expect_whole_and_after_the_write(const ibv_mr& mr) const {
        constexpr size_t length = 3000;
        auto* const start = static_cast<uint8_t*>(mr.addr) + 4 * page;
        const std::atomic_ref word{*reinterpret_cast<uint64_t*>(start)};
        for (uint64_t round = 1, former = 0; round <= 500; ++round) {
            const auto byte = static_cast<uint8_t>(round);
            const uint64_t announcement = byte * uint64_t{0x0101'0101'0101'0101};
            std::fill_n(source.data, length, byte);
            const int error = post_batch(client.get(), round, [&](ibv_qp_ex* qp) {
                ibv_wr_rdma_write(qp, mr.rkey, address_of(start + page));
                ibv_wr_set_sge(qp, source_mr->lkey, address_of(source.data), length);
                ibv_wr_atomic_write(qp, mr.rkey, address_of(start), &announcement);
            });
            ASSERT_EQ(error, 0);
            const auto deadline = std::chrono::steady_clock::now() + 30s;
            uint64_t seen = former;
            for (int looks = 1; (seen = word.load()) == former; ++looks) {
                if (looks % 4096 != 0) continue;
                ASSERT_LT(std::chrono::steady_clock::now(), deadline);
                usleep(1);
            }
            ASSERT_EQ(seen, announcement);
            ASSERT_EQ(bytes(start + page, length), Data(length, byte));
            former = seen;
            for (int count = 0; count < 2; ++count) ASSERT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
        }
    }
};

TEST_F(AtomicWrite, ItAndFlushAreOfferedOnRcOnly) {
    ibv_device_attr_ex device{};
    ASSERT_EQ(ibv_query_device_ex(context.get(), nullptr, &device), 0);
    // Bits 38 to 40 are a FLUSH to global visibility, one to persistence, and ATOMIC WRITE.
    EXPECT_EQ(device.device_cap_flags_ex >> 38, 0b101U);
    for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD}) {
        for (const uint64_t operation : {uint64_t{IBV_QP_EX_WITH_ATOMIC_WRITE}, flush::send_op}) {
            errno = 0;
            EXPECT_EQ(try_qp(type, operation), nullptr);
            EXPECT_EQ(errno, EOPNOTSUPP);
        }
    }
    const auto unreliable = make_qp(client_cq.get(), nullptr, IBV_QPT_UC);
    connect(unreliable.get(), make_qp(server_cq.get(), nullptr, IBV_QPT_UC).get());
    EXPECT_EQ(post_batch(unreliable.get(), 1,
                         [this](ibv_qp_ex* qp) { ibv_wr_atomic_write(qp, target_mr->rkey, at(0), source.data); }),
              EINVAL);
    ibv_send_wr plain = request(IBV_WR_ATOMIC_WRITE, at(0), target_mr->rkey);
    ibv_send_wr* bad = nullptr;
    EXPECT_EQ(ibv_post_send(client.get(), &plain, &bad), EOPNOTSUPP);
}

TEST_F(AtomicWrite, ItStoresTheEightBytesThatWereGivenAndNoOther) {
    Data expected = pattern(size, 1);
    std::ranges::copy(expected, target.data);
    for (const size_t offset : {size_t{0}, page - 8, 9 * page + 24, size - 8}) {
        Data word = pattern(8, offset + 2);
        std::ranges::copy(word, &expected[offset]);
        const ibv_wc done = complete([&](ibv_qp_ex* qp) {
            ibv_wr_atomic_write(qp, target_mr->rkey, at(offset), word.data());
            // They need no MR, and the call has taken them.
            std::ranges::fill(word, 0);
        });
        EXPECT_EQ(std::tuple(done.status, done.opcode, done.wr_id), std::tuple(IBV_WC_SUCCESS, IBV_WC_ATOMIC_WRITE, 7));
    }
    EXPECT_EQ(bytes(target.data, size), expected);
}

TEST_F(AtomicWrite, ARefusedOneChangesNothing) {
    const auto unwritable = make_mr(target.data, size, all_access & ~IBV_ACCESS_REMOTE_WRITE);
    const auto too_short = make_mr(target.data, 12);
    EXPECT_EQ(status_of(target_mr->rkey, at(4)), IBV_WC_REM_INV_REQ_ERR);
    EXPECT_EQ(status_of(target_mr->rkey ^ 1, at(0)), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(status_of(unwritable->rkey, at(0)), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(status_of(too_short->rkey, at(8)), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(bytes(target.data, size), Data(size));
    // It is a kind of WRITE, and so needs no atomic access.
    const auto writable = make_mr(target.data, size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    EXPECT_EQ(status_of(writable->rkey, at(0)), IBV_WC_SUCCESS);
}

TEST_F(AtomicWrite, APollingThreadSeesItWholeAndAfterTheWriteBeforeIt) {
    expect_whole_and_after_the_write(*target_mr);
    // The daemon maps a sealed memfd in either mode.
    const int file = memfd_create("sealed", MFD_ALLOW_SEALING);
    ASSERT_EQ(ftruncate(file, 16 * page) | fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK), 0);
    const Pages shared{16, PROT_READ | PROT_WRITE, MAP_SHARED, file};
    expect_whole_and_after_the_write(*make_mr(shared.data, shared.size));
    close(file);
}

struct Flush : Placing {
    [[nodiscard]] ibv_wc_status status_of(uint32_t rkey, uint64_t remote, size_t length, uint8_t type, uint8_t level) {
        reconnect();
        return complete([&](ibv_qp_ex* qp) { wr_flush(qp, rkey, remote, length, type, level); }).status;
    }

    Owned<ibv_mr> flushable = make_mr(target.data, size, all_access | flush::access_global);
};

TEST_F(Flush, ItCompletesAfterTheWritesBeforeIt) {
    for (const uint8_t level : {flush::range, flush::whole_mr}) {
        const Data data = pattern(size, level);
        std::ranges::copy(data, source.data);
        const ibv_wc done = complete([&](ibv_qp_ex* qp) {
            qp->wr_flags = 0;
            ibv_wr_rdma_write(qp, flushable->rkey, at(0));
            ibv_wr_set_sge(qp, source_mr->lkey, address_of(source.data), size);
            qp->wr_flags = IBV_SEND_SIGNALED;
            wr_flush(qp, flushable->rkey, at(0), size, flush::global, level);
        });
        EXPECT_EQ(std::tuple(done.status, done.opcode, done.wr_id), std::tuple(IBV_WC_SUCCESS, flush::completion, 7));
        EXPECT_EQ(bytes(target.data, size), data);
    }
}

TEST_F(Flush, TheMrHasToAllowItAndHoldTheRange) {
    const uint32_t key = flushable->rkey;
    EXPECT_EQ(status_of(target_mr->rkey, at(0), 8, flush::global, flush::range), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(status_of(target_mr->rkey, at(0), 8, flush::global, flush::whole_mr), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(status_of(key ^ 1, at(0), 8, flush::global, flush::whole_mr), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(status_of(key, at(1), size, flush::global, flush::range), IBV_WC_REM_ACCESS_ERR);
    // A FLUSH of the whole MR ignores the range.
    EXPECT_EQ(status_of(key, 0, size_t{1} << 40, flush::global, flush::whole_mr), IBV_WC_SUCCESS);
    const auto only_flushable = make_mr(target.data, size, flush::access_global);
    EXPECT_EQ(status_of(only_flushable->rkey, at(1), size - 1, flush::global, flush::range), IBV_WC_SUCCESS);
}

TEST_F(Flush, PersistenceIsNeverPromised) {
    errno = 0;
    EXPECT_EQ(ibv_reg_mr_iova2(pd.get(), target.data, size, at(0), all_access | flush::access_persistent), nullptr);
    EXPECT_EQ(errno, EOPNOTSUPP);
    for (const uint8_t type : {flush::persistent, uint8_t{flush::global | flush::persistent}})
        EXPECT_EQ(status_of(flushable->rkey, at(0), 8, type, flush::range), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Flush, OperandsThatNoPacketCanHoldFailTheWholeBatch) {
    const auto error_of = [this](size_t length, uint8_t type, uint8_t level) {
        return post_batch(client.get(), 1, [&](ibv_qp_ex* qp) {
            const uint64_t ones = ~uint64_t{0};
            ibv_wr_atomic_write(qp, flushable->rkey, at(8), &ones);
            wr_flush(qp, flushable->rkey, at(0), length, type, level);
        });
    };
    EXPECT_EQ(error_of(8, 0, flush::range), EINVAL);
    EXPECT_EQ(error_of(8, 0x11, flush::range), EINVAL);
    EXPECT_EQ(error_of(8, flush::global, 2), EINVAL);
    EXPECT_EQ(error_of(size_t{1} << 32, flush::global, flush::range), EINVAL);
    EXPECT_EQ(write_to(at(0), target_mr->rkey, Data(8)), IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(target.data, size), Data(size));
}

}  // namespace verbs
