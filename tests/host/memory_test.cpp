// What registration may and may not do to a program's memory, in either mode.
#include <fcntl.h>

#include <atomic>
#include <fstream>

#include "tests/host/fixture.hpp"

namespace verbs {

struct Memory : Loopback {
    static std::string mapping_of(const void* pointer) {
        std::ifstream maps{"/proc/self/maps"};
        for (std::string line; std::getline(maps, line);) {
            if (address_of(pointer) < std::stoull(line.substr(line.find('-') + 1), nullptr, 16)) return line;
        }
        return {};
    }

    static bool is_shared(const void* pointer) {
        const std::string line = mapping_of(pointer);
        return line.at(line.find(' ') + 4) == 's';
    }

    void expect_writable(uint8_t* start, size_t length, const ibv_mr& mr, uint32_t seed) const {
        EXPECT_EQ(write_to(address_of(start), mr.rkey, pattern(length, seed)), IBV_WC_SUCCESS);
        EXPECT_EQ(bytes(start, length), pattern(length, seed));
    }

    static void expect_ordinary(const Pages& pages, const Data& contents) {
        EXPECT_EQ(bytes(pages.data, pages.size), contents);
        EXPECT_FALSE(is_shared(pages.data));
        EXPECT_TRUE(succeeded(in_child([&] { return std::memset(pages.data, 0, pages.size) != nullptr; })));
        EXPECT_EQ(bytes(pages.data, pages.size), contents);
        madvise(pages.data, pages.size, MADV_DONTNEED);
        EXPECT_EQ(bytes(pages.data, pages.size), Data(pages.size));
    }

    const bool maps = std::string{std::getenv("PVROCE_MEMORY")} == "map";
};

TEST_F(Memory, UnmappedOrReadOnlyMemoryIsRefusedAtOnce) {
    const Pages pages{3};
    mprotect(pages.data + page, page, PROT_READ);
    munmap(pages.data + 2 * page, page);
    EXPECT_TRUE(ibv_reg_mr_iova2(pd.get(), pages.data, 2 * page, 0, IBV_ACCESS_LOCAL_WRITE) == nullptr &&
                errno == EFAULT);
    EXPECT_TRUE(ibv_reg_mr_iova2(pd.get(), pages.data, 2 * page + 1, 0, 0) == nullptr && errno == EFAULT);
    EXPECT_TRUE(ibv_reg_mr_iova2(pd.get(), nullptr, 1, 0, 0) == nullptr && errno == EFAULT);
    EXPECT_NE(make_mr(pages.data, 2 * page, IBV_ACCESS_REMOTE_READ), nullptr);
}

TEST_F(Memory, OnlyWholePagesMoveAndTheyComeBackOrdinary) {
    const Pages pages{6};
    Data model = pattern(pages.size, 1);
    std::ranges::copy(model, pages.data);
    auto mr = make_mr(pages.data + 100, 5 * page);
    EXPECT_FALSE(is_shared(pages.data) || is_shared(pages.data + 5 * page));
    EXPECT_EQ(is_shared(pages.data + page), maps);
    EXPECT_EQ(bytes(pages.data, pages.size), model);
    expect_writable(pages.data + 100, 5 * page, *mr, 2);
    std::ranges::copy(pattern(5 * page, 2), &model[100]);
    mr.reset();
    EXPECT_FALSE(is_shared(pages.data + page));
    expect_ordinary(pages, model);
}

TEST_F(Memory, ARangeThatMovesInSeveralStepsKeepsEveryByte) {
    const Pages pages{9000};
    const Data model = pattern(pages.size, 1);
    std::ranges::copy(model, pages.data);
    auto mr = make_mr(pages.data, pages.size);
    EXPECT_EQ(is_shared(pages.data) && is_shared(pages.data + pages.size - 1), maps);
    EXPECT_EQ(std::memcmp(pages.data, model.data(), pages.size), 0);
    mr.reset();
    EXPECT_EQ(mapping_of(pages.data), mapping_of(pages.data + pages.size - 1));
    expect_ordinary(pages, model);
}

TEST_F(Memory, ARangeThatIsSplitAndProtectedComesBackSo) {
    const Pages pages{2000};
    const Data model = pattern(pages.size, 1);
    std::ranges::copy(model, pages.data);
    auto mr = make_mr(pages.data, pages.size);
    mprotect(pages.data + 300 * page, 900 * page, PROT_READ);
    mr.reset();
    EXPECT_EQ(std::memcmp(pages.data, model.data(), pages.size), 0);
    for (const size_t number : {0, 299, 300, 600, 1199, 1200, 1999}) {
        const char* const expected = number >= 300 && number < 1200 ? " r--p " : " rw-p ";
        EXPECT_NE(mapping_of(pages.data + number * page).find(expected), std::string::npos) << number;
    }
}

TEST_F(Memory, OverlappingMrsSeeTheSameBytesWhicheverGoesFirst) {
    const Pages pages{12};
    auto first = make_mr(pages.data + 10, 6 * page);
    auto second = make_mr(pages.data + 3 * page + 5, 8 * page);
    const auto inner = make_mr(pages.data + 4 * page + 1, 100);
    expect_writable(pages.data + 10, 6 * page, *first, 1);
    expect_writable(pages.data + 3 * page + 5, 8 * page, *second, 2);
    first.reset();
    EXPECT_EQ(bytes(pages.data + 10, 2 * page), pattern(2 * page, 1));
    expect_writable(pages.data + 3 * page + 5, 8 * page, *second, 3);
    second.reset();
    EXPECT_EQ(bytes(pages.data + 3 * page + 5, 8 * page), pattern(8 * page, 3));
    expect_writable(pages.data + 4 * page + 1, 100, *inner, 4);
}

TEST_F(Memory, StackAndSharedRangesWork) {
    std::array<uint8_t, 5 * page> on_stack{};
    const auto stack_mr = make_mr(on_stack.data(), on_stack.size());
    EXPECT_FALSE(is_shared(&on_stack[2 * page]));
    expect_writable(on_stack.data(), on_stack.size(), *stack_mr, 1);

    for (const int seals : {0, F_SEAL_SHRINK}) {
        const int file = memfd_create("theirs", MFD_ALLOW_SEALING);
        ASSERT_TRUE(ftruncate(file, 8 * page) == 0 && fcntl(file, F_ADD_SEALS, seals) == 0);
        const Pages view{8, PROT_READ | PROT_WRITE, MAP_SHARED, file};
        const Pages other_view{8, PROT_READ, MAP_SHARED, file};
        expect_writable(view.data + page + 3, 6 * page, *make_mr(view.data + page + 3, 6 * page), 2);
        EXPECT_EQ(bytes(other_view.data + page + 3, 6 * page), pattern(6 * page, 2));
        close(file);
    }
}

TEST_F(Memory, ARacingThreadLosesNoWrite) {
    const Pages pages{64};
    const std::span<volatile uint64_t> words{reinterpret_cast<uint64_t*>(pages.data), pages.size / 8};
    // Registered before the thread starts, so that it moves for any user and has to come back under the race.
    auto mr = make_mr(pages.data, pages.size);
    uint64_t rounds = 0;
    {
        const std::jthread racer{[&](const std::stop_token& stop) {
            for (; !stop.stop_requested(); ++rounds) {
                for (size_t i = 0; i < words.size(); i += 64) words[i] = words[i] + 1;
            }
        }};
        for (int i = 0; i < 100; ++i) {
            std::this_thread::sleep_for(100us);
            mr.reset();
            mr = make_mr(pages.data, pages.size);
        }
        mr.reset();
    }
    for (size_t i = 0; i < words.size(); i += 64) ASSERT_EQ(uint64_t{words[i]}, rounds);
    expect_ordinary(pages, bytes(pages.data, pages.size));
}

TEST_F(Memory, AForkedChildGetsItsOwnCopyAndCannotTouchTheParents) {
    expect_writable(target.data, size, *target_mr, 1);
    const Pages signal{1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS};
    const std::atomic_ref parent_has_written{*signal.data};
    const pid_t child = in_child([&] {
        while (parent_has_written == 0) sched_yield();
        const bool kept_snapshot = bytes(target.data, size) == pattern(size, 1);
        std::memset(target.data, 0xee, size);
        server.reset();
        target_mr.reset();
        return kept_snapshot && open_first_device() != nullptr;
    });
    expect_writable(target.data, size, *target_mr, 2);
    parent_has_written = 1;
    EXPECT_TRUE(succeeded(child));
    EXPECT_EQ(bytes(target.data, size), pattern(size, 2));
    expect_writable(target.data, size, *target_mr, 3);
    target_mr.reset();
    expect_ordinary(target, pattern(size, 3));
}

TEST_F(Memory, NewMemoryAtAnOldMrsAddressIsItsOwn) {
    const Pages pages{8};
    auto stale = make_mr(pages.data, pages.size);
    ASSERT_EQ(mmap(pages.data, pages.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
              pages.data);
    auto fresh = make_mr(pages.data, pages.size);
    expect_writable(pages.data, pages.size, *fresh, 1);
    stale.reset();
    fresh.reset();
    expect_ordinary(pages, pattern(pages.size, 1));
}

// Mapped pages stay pinned, as on hardware. Copied ones are gone, which must fail the request rather than pass it.
TEST_F(Memory, UnmappingATargetNeverGivesAFalseSuccess) {
    mprotect(target.data + 8 * page, page, PROT_NONE);
    expect(server.get(), {sge(*target_mr, 0, 10 * page)});
    post(client.get(), request(IBV_WR_SEND), {sge(*source_mr, 0, 9 * page)});
    EXPECT_EQ(await(client_cq.get()).status, maps ? IBV_WC_SUCCESS : IBV_WC_REM_OP_ERR);
    EXPECT_EQ(await(server_cq.get()).status == IBV_WC_SUCCESS, maps);
}

TEST_F(Memory, UnmappingASourceFailsOnlyItsOwnRequest) {
    mprotect(source.data + 8 * page, page, PROT_NONE);
    const auto write = request(IBV_WR_RDMA_WRITE, address_of(target.data), target_mr->rkey);
    post(client.get(), write, {sge(*source_mr, 0, 2 * page)});
    post(client.get(), write, {sge(*source_mr, 7 * page, 2 * page)});
    EXPECT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
    EXPECT_EQ(await(client_cq.get()).status, maps ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR);
}

TEST_F(Memory, APeerThatExecsFallsSilent) {
    const Pages shared{1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS};
    auto* const numbers = reinterpret_cast<std::atomic<uint32_t>*>(shared.data);
    client = make_qp(client_cq.get());
    const uint32_t own_number = client->qp_num;
    const pid_t child = in_child([&] {
        (void)context.release();
        context = open_first_device();
        (void)pd.release();
        pd = own(ibv_alloc_pd(context.get()), ibv_dealloc_pd);
        const auto cq = make_cq(4);
        const auto qp = make_qp(cq.get());
        const auto mr = make_mr(target.data, size);
        bring_up(qp.get(), address(gid, 0), own_number);
        numbers[1] = mr->rkey;
        numbers[0] = qp->qp_num;
        while (std::atomic_ref{target.data[999]} == 0) sched_yield();
        return execlp("sleep", "sleep", "60", nullptr) == 0;
    });
    while (numbers[0] == 0) sched_yield();
    bring_up(client.get(), address(gid, 0), numbers[0], IBV_MTU_1024, 12);
    EXPECT_EQ(write_to(address_of(target.data), numbers[1], Data(1000, 1)), IBV_WC_SUCCESS);
    ibv_wc_status status = IBV_WC_SUCCESS;
    while (status == IBV_WC_SUCCESS) status = write_to(address_of(target.data), numbers[1], Data(1000, 1));
    // The second is for a write that falls between the exec and the daemon's hearing of it.
    EXPECT_TRUE(status == IBV_WC_RETRY_EXC_ERR || status == IBV_WC_REM_OP_ERR) << status;
    EXPECT_EQ(waitpid(child, nullptr, WNOHANG), 0);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
}

}  // namespace verbs
