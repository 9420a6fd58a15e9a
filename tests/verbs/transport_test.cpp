// What the transport promises to programs, with real cores and real copies.
#include <fcntl.h>

#include <deque>

#include "tests/verbs/cm_fixture.hpp"
#include "tests/verbs/fixture.hpp"

namespace verbs {

// Its QPs can be on another poll core than those of the test's own context.
struct SecondContext : Loopback {
    void TestBody() override {}
};

// Memory that the daemon maps in either mode.
struct SealedPages {
    SealedPages() { require(pages.data != MAP_FAILED, "cannot make a sealed memfd"); }
    SealedPages(const SealedPages&) = delete;
    SealedPages& operator=(const SealedPages&) = delete;
    ~SealedPages() { close(file); }

    int file = memfd_create("sealed", MFD_ALLOW_SEALING);
    Pages pages{16, PROT_READ | PROT_WRITE, MAP_SHARED,
                (ftruncate(file, 16 * page) | fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK)) == 0 ? file : -1};
};

struct Transport : Loopback {
    // Counts how often a thread sees a word that is neither all zeros nor all ones, while WRITEs that end in it come.
    template <class Word>
    uint64_t count_torn(const ibv_mr& mr, size_t length, int rounds = 300) {
        uint8_t* const end = static_cast<uint8_t*>(mr.addr) + 4 * page + sizeof(Word);
        std::fill_n(source.data + size / 2, size / 2, 0xff);
        std::fill_n(end - length, length, 0);
        uint64_t torn = 0;
        std::jthread watcher{[&](const std::stop_token& token) {
            const std::atomic_ref word{*reinterpret_cast<Word*>(end - sizeof(Word))};
            for (int looks = 0; looks % 4096 != 0 || !token.stop_requested(); looks = (looks + 1) % 4096) {
                const Word seen = word.load(std::memory_order_relaxed);
                torn += seen != 0 && seen != static_cast<Word>(~Word{0}) ? 1 : 0;
            }
        }};
        ibv_send_wr write = request(IBV_WR_RDMA_WRITE, address_of(end - length), mr.rkey);
        for (int count = 0; count < 16 * rounds; ++count) {
            write.send_flags = count % 16 == 15 ? IBV_SEND_SIGNALED : 0;
            post(client.get(), write, {sge(*source_mr, count % 2 * size / 2, length)});
            if (write.send_flags != 0) require(await(client_cq.get()).status == IBV_WC_SUCCESS, "a WRITE failed");
        }
        watcher = {};
        return torn;
    }

    // Adds 1 to the word many times through each MR at once, and expects no addition to be lost.
    static void add_through(const std::array<std::pair<const Loopback*, const ibv_mr*>, 2>& users, uint64_t& word) {
        constexpr int batch = 16;
        constexpr int batches = 1000;
        {
            std::vector<std::jthread> threads;
            threads.reserve(users.size());
            for (const auto& [user, mr] : users) {
                threads.emplace_back([&word, user, mr] {
                    ibv_send_wr add = request(IBV_WR_ATOMIC_FETCH_AND_ADD);
                    add.wr.atomic = {address_of(&word), 1, 0, mr->rkey};
                    for (int round = 0; round < batches; ++round) {
                        for (int count = 0; count < batch; ++count)
                            post(user->client.get(), add, {sge(*user->source_mr, 0, 8)});
                        for (int count = 0; count < batch; ++count)
                            EXPECT_EQ(await(user->client_cq.get()).status, IBV_WC_SUCCESS);
                    }
                });
            }
        }
        EXPECT_EQ(word, users.size() * batch * batches);
    }
};

TEST_F(Transport, AnAlignedWordLandsWholeInMappedMemory) {
    const SealedPages shared;
    const auto mr = make_mr(shared.pages.data, shared.pages.size);
    EXPECT_EQ(count_torn<uint16_t>(*mr, 2), 0U);
    EXPECT_EQ(count_torn<uint32_t>(*mr, 4), 0U);
    EXPECT_EQ(count_torn<uint64_t>(*mr, 8), 0U);
}

TEST_F(Transport, TheLastEightBytesOfAWriteLandWholeInAnyMemoryEvenFromTwoPackets) {
    for (const size_t length : {8, 64, 203, 1028}) EXPECT_EQ(count_torn<uint64_t>(*target_mr, length), 0U) << length;
}

// How the kernel copies fewer than 8 bytes depends on the CPU, so no test runs this. The manual has its result.
struct KernelCopy : Transport {};

TEST_F(KernelCopy, StoresAlignedWordsWhole) {
    constexpr int rounds = 62'500;
    EXPECT_EQ(count_torn<uint16_t>(*target_mr, 2, rounds), 0U);
    EXPECT_EQ(count_torn<uint32_t>(*target_mr, 4, rounds), 0U);
    EXPECT_EQ(count_torn<uint64_t>(*target_mr, 8, rounds), 0U);
}

TEST_F(Transport, AtomicsOfTwoContextsAreNotLost) {
    const SecondContext other;
    uint64_t word = 0;
    const auto one = make_mr(&word, 8);
    const auto two = other.make_mr(&word, 8);
    add_through({{{this, one.get()}, {&other, two.get()}}}, word);
}

TEST_F(Transport, AtomicsThroughAMappedAndACopiedMrAreNotLost) {
    const SecondContext other;
    const SealedPages shared;
    const auto mapped = make_mr(shared.pages.data, shared.pages.size);
    const auto copied = other.make_mr(shared.pages.data, 8);
    add_through({{{this, mapped.get()}, {&other, copied.get()}}}, *reinterpret_cast<uint64_t*>(shared.pages.data));
}

TEST_F(Transport, OnlyTheReceiveWhoseMemoryHasGoneFails) {
    const Pages buffers{3};
    const auto mr = make_mr(buffers.data + 1, buffers.size - 2);
    for (const size_t offset : {size_t{1}, 2 * page, size_t{100}}) expect(server.get(), {sge(*mr, offset, 64)});
    ASSERT_EQ(mmap(buffers.data + 2 * page, page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
              buffers.data + 2 * page);
    // One call, so that the three are copied together.
    ibv_sge from = sge(*source_mr, 0, 64);
    std::array<ibv_send_wr, 3> sends{};
    for (ibv_send_wr& send : sends)
        send = {0, &send != &sends.back() ? &send + 1 : nullptr, &from, 1, IBV_WR_SEND, IBV_SEND_SIGNALED};
    ibv_send_wr* bad = nullptr;
    ASSERT_EQ(ibv_post_send(client.get(), sends.data(), &bad), 0);
    for (const auto status : {IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR})
        EXPECT_EQ(await(server_cq.get()).status, status);
    for (const auto status : {IBV_WC_SUCCESS, IBV_WC_REM_OP_ERR, IBV_WC_WR_FLUSH_ERR})
        EXPECT_EQ(await(client_cq.get()).status, status);
}

// More than a poll core keeps polling.
TEST_F(Transport, EachOfManyIdleContextsIsHeardBesideABusyOne) {
    const std::jthread busy{[this](const std::stop_token& token) {
        while (!token.stop_requested())
            EXPECT_EQ(write_to(address_of(target.data), target_mr->rkey, Data(size)), IBV_WC_SUCCESS);
    }};
    const std::deque<SecondContext> others(40);
    for (uint32_t round = 0; round < 3; ++round, std::this_thread::sleep_for(5ms)) {
        for (const SecondContext& other : others) {
            const Data data = pattern(100, round);
            ASSERT_EQ(other.write_to(address_of(other.target.data), other.target_mr->rkey, data), IBV_WC_SUCCESS);
            EXPECT_EQ(bytes(other.target.data, data.size()), data);
        }
        // The daemon's own QP 1 is as idle as they are.
        CmEnd active;
        CmEnd passive;
        CmEnd::join(active, passive);
    }
}

// For a test that stalls the core of these QPs.
TEST(Holder, KeepsOneQpUntilItIsKilled) {
    const auto context = open_first_device();
    ibv_cq* const cq = ibv_create_cq(context.get(), 1, nullptr, nullptr, 0);
    ibv_qp_init_attr shape{nullptr, cq, cq, nullptr, {1, 1, 1, 1, 0}, IBV_QPT_RC};
    ASSERT_NE(ibv_create_qp(ibv_alloc_pd(context.get()), &shape), nullptr);
    std::puts("holding");
    std::fflush(stdout);
    pause();
}

}  // namespace verbs
