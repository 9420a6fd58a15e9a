// `--memory=map` must never change what a correct program computes.
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <functional>

#include "tests/verbs/memory_fixture.hpp"

namespace verbs {
namespace map_test {

struct Fresh : Memory {
    void TestBody() override {}
};

// For work that leaves its mark on the process. It gets a device of its own.
void in_own_process(const std::function<void(Fresh&)>& work) {
    std::fflush(stdout);
    EXPECT_TRUE(succeeded(in_child([&] {
        work(*new Fresh);
        std::fflush(stdout);
        return !testing::Test::HasFailure();
    })));
}

std::jthread idle_thread() {
    return std::jthread{[](const std::stop_token& stop) {
        while (!stop.stop_requested()) std::this_thread::sleep_for(1ms);
    }};
}

void fill(const Pages& pages, uint32_t seed) { std::ranges::copy(pattern(pages.size, seed), pages.data); }
bool holds(const Pages& pages, uint32_t seed) { return bytes(pages.data, pages.size) == pattern(pages.size, seed); }

void expect_child_gets_a_copy(const Pages& pages, uint32_t seed) {
    EXPECT_TRUE(succeeded(in_child([&] {
        const bool inherited = holds(pages, seed);
        fill(pages, seed + 1);
        return inherited;
    })));
    EXPECT_TRUE(holds(pages, seed));
}

std::string flags_of(const void* pointer) {
    const std::string heading = Memory::mapping_of(pointer);
    std::ifstream smaps{"/proc/self/smaps"};
    std::string line;
    while (std::getline(smaps, line) && line != heading) continue;
    while (std::getline(smaps, line) && !line.starts_with("VmFlags:")) continue;
    return line;
}

size_t mapping_count() {
    std::ifstream maps{"/proc/self/maps"};
    return std::count(std::istreambuf_iterator<char>{maps}, {}, '\n');
}

// The descriptors whose target's name contains `part`.
std::vector<int> descriptors_of(const std::string& part) {
    std::vector<int> found;
    for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
        if (read_symlink(entry).string().find(part) != std::string::npos)
            found.push_back(std::stoi(entry.path().filename()));
    }
    return found;
}

size_t bytes_in_shared_memory() {
    size_t total = 0;
    for (const int fd : descriptors_of("pvroce-memory")) {
        struct stat status{};
        if (fstat(fd, &status) == 0) total += status.st_blocks * 512;
    }
    return total;
}

void forbid_new_descriptors() {
    const rlimit none{0, 0};
    require(setrlimit(RLIMIT_NOFILE, &none) == 0, "setrlimit failed");
}

// The daemon cannot stop mapping an MR while a window is bound to it.
Owned<ibv_mw> bind_window(const Loopback& loopback) {
    auto window = own(ibv_alloc_mw(loopback.pd.get(), IBV_MW_TYPE_1), ibv_dealloc_mw);
    ibv_mw_bind bind{0,
                     IBV_SEND_SIGNALED,
                     {loopback.target_mr.get(), address_of(loopback.target.data), page, IBV_ACCESS_REMOTE_WRITE}};
    require(ibv_bind_mw(loopback.client.get(), window.get(), &bind) == 0 &&
                await(loopback.client_cq.get()).status == IBV_WC_SUCCESS,
            "the bind failed");
    return window;
}

// Pins a buffer. Its rings are mapped only while it reads.
class Uring {
public:
    explicit Uring(const Pages& pages) : pages_{pages} {
        const iovec buffer{pages.data, pages.size};
        require(syscall(SYS_io_uring_register, fd_, IORING_REGISTER_BUFFERS, &buffer, 1) == 0, "io_uring is refused");
    }

    // Closing alone would unpin the pages only later.
    void end() const {
        syscall(SYS_io_uring_register, fd_, IORING_UNREGISTER_BUFFERS, nullptr, 0);
        close(fd_);
    }

    // Has the kernel read the pattern into the pages that it has pinned.
    void read(uint32_t seed) const {
        const int file = memfd_create("data", 0);
        require(write(file, pattern(pages_.size, seed).data(), pages_.size) > 0, "write failed");
        auto* const ring = static_cast<uint8_t*>(map(IORING_OFF_SQ_RING));
        auto* const entry = static_cast<io_uring_sqe*>(map(IORING_OFF_SQES));
        *entry = {};
        entry->opcode = IORING_OP_READ_FIXED;
        entry->fd = file;
        entry->addr = address_of(pages_.data);
        entry->len = pages_.size;
        ++*reinterpret_cast<std::atomic<uint32_t>*>(ring + setup_.sq_off.tail);
        require(syscall(SYS_io_uring_enter, fd_, 1, 1, IORING_ENTER_GETEVENTS, nullptr, 0) == 1, "the read failed");
        ++*reinterpret_cast<std::atomic<uint32_t>*>(ring + setup_.cq_off.head);
        munmap(ring, page);
        munmap(entry, page);
    }

private:
    [[nodiscard]] void* map(off_t offset) const {
        return mmap(nullptr, page, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, offset);
    }

    const Pages& pages_;
    io_uring_params setup_{};
    int fd_ = static_cast<int>(syscall(SYS_io_uring_setup, 1, &setup_));
};

// Registered before the device is first used, as a program's own usually are.
uint8_t* bytes_for_fork_handlers = nullptr;
template <int Index>
void count_fork_step() {
    if (bytes_for_fork_handlers != nullptr) ++bytes_for_fork_handlers[Index];
}
const int fork_handlers = pthread_atfork(count_fork_step<0>, count_fork_step<1>, count_fork_step<2>);

}  // namespace map_test

TEST_F(Memory, AForkedChildSeesOneInstantOfARacingThread) {
    for (int round = 0; round < 10; ++round) {
        await_single_thread();
        const Pages pages{512};
        const auto mr = make_mr(pages.data, pages.size);
        ASSERT_EQ(is_shared(pages.data), maps);
        auto& first = *reinterpret_cast<std::atomic<uint64_t>*>(pages.data);
        auto& second = *reinterpret_cast<std::atomic<uint64_t>*>(pages.data + pages.size - 8);
        std::atomic<uint64_t> outside{0};
        {
            const std::jthread racer{[&](const std::stop_token& stop) {
                for (; !stop.stop_requested(); ++outside) ++first, ++second;
            }};
            while (outside == 0) sched_yield();
            EXPECT_TRUE(succeeded(in_child([&] { return first - outside <= 1 && second - outside <= 1; })));
        }
        EXPECT_TRUE(first == outside && second == outside);
        expect_writable(pages.data, size, *mr, 1);
    }
}

TEST_F(Memory, TheProgramsForkHandlersWriteToTheirOwnSide) {
    ASSERT_EQ(map_test::fork_handlers, 0);
    const auto window = map_test::bind_window(*this);
    for (uint8_t* const start : {source.data, target.data}) {
        map_test::bytes_for_fork_handlers = start;
        const pid_t child = in_child([start] { return bytes(start, 3) == Data{1, 0, 1}; });
        map_test::bytes_for_fork_handlers = nullptr;
        EXPECT_TRUE(succeeded(child));
        EXPECT_EQ(bytes(start, 3), (Data{1, 1, 0}));
    }
    EXPECT_EQ(write_to(address_of(target.data), window->rkey, pattern(page, 1)), IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(target.data, page), pattern(page, 1));
}

TEST_F(Memory, AForkedChildHasOrdinaryMemory) {
    map_test::fill(target, 1);
    EXPECT_TRUE(succeeded(in_child([this] {
        const map_test::Fresh fresh;
        auto mr = fresh.make_mr(target.data, size);
        const bool is_mapped = is_shared(target.data);
        mr.reset();
        return is_mapped == maps && map_test::holds(target, 1) && madvise(target.data, size, MADV_FREE) == 0;
    })));
    expect_writable(target.data, size, *target_mr, 2);
}

TEST_F(Memory, ForkAndDeregistrationNeedNotOpenProc) {
    map_test::in_own_process([](map_test::Fresh& own) {
        map_test::fill(own.source, 1);
        map_test::forbid_new_descriptors();
        own.target_mr.reset();
        EXPECT_EQ(madvise(own.target.data, size, MADV_FREE), 0);
        map_test::expect_child_gets_a_copy(own.source, 1);
    });
}

TEST_F(Memory, AChildGetsItsOwnCopyEvenWithNoWayToReadProc) {
    map_test::in_own_process([](map_test::Fresh& own) {
        map_test::fill(own.target, 1);
        for (const int fd : map_test::descriptors_of("/proc/")) close(fd);
        map_test::forbid_new_descriptors();
        map_test::expect_child_gets_a_copy(own.target, 1);
        own.expect_writable(own.target.data, size, *own.target_mr, 2);
    });
}

TEST_F(Memory, AChildDestroysInheritedMrsWhileAThreadRegisters) {
    const Pages pages{64};
    const std::jthread registrar{[&](const std::stop_token& stop) {
        while (!stop.stop_requested()) (void)make_mr(pages.data, pages.size);
    }};
    for (int i = 0; i < 50; ++i) {
        ASSERT_TRUE(succeeded(in_child([this] {
            alarm(60);
            return ibv_dereg_mr(source_mr.get()) == 0 && ibv_dereg_mr(target_mr.get()) == 0 &&
                   ibv_close_device(context.get()) == 0;
        })));
    }
    expect_writable(target.data, size, *target_mr, 1);
}

TEST_F(Memory, MrsComeAndGoAfterTheMainThreadHasExited) {
    map_test::in_own_process([](map_test::Fresh& own) {
        std::thread{[&own] {
            while (std::ifstream{"/proc/self/maps"}.peek() != EOF) sched_yield();
            map_test::fill(own.target, 1);
            own.target_mr.reset();
            expect_ordinary(own.target, pattern(size, 1));
            const auto mr = own.make_mr(own.target.data, size);
            EXPECT_EQ(is_shared(own.target.data), own.maps);
            map_test::fill(own.target, 2);
            map_test::expect_child_gets_a_copy(own.target, 2);
            std::fflush(stdout);
            _exit(HasFailure() ? 1 : 0);
        }}.detach();
        // Not pthread_exit(), which would unwind through the test framework.
        syscall(SYS_exit, 0);
    });
}

TEST_F(Memory, PagesThatArePinnedBeforeRegistrationStayPinned) {
    map_test::in_own_process([](map_test::Fresh& own) {
        const Pages pages{4};
        const map_test::Uring uring{pages};
        auto mr = own.make_mr(pages.data, pages.size);
        uring.read(1);
        EXPECT_TRUE(map_test::holds(pages, 1));
        own.expect_writable(pages.data, pages.size, *mr, 2);
        mr.reset();
        uring.read(3);
        EXPECT_TRUE(map_test::holds(pages, 3));
    });
}

TEST_F(Memory, PagesThatArePinnedAfterRegistrationStayPinned) {
    map_test::in_own_process([](map_test::Fresh& own) {
        const Pages pages{4};
        auto mr = own.make_mr(pages.data, pages.size);
        const map_test::Uring uring{pages};
        uring.read(1);
        map_test::expect_child_gets_a_copy(pages, 1);
        mr.reset();
        uring.read(3);
        map_test::expect_child_gets_a_copy(pages, 3);
        uring.end();
        own.target_mr.reset();
        expect_ordinary(pages, pattern(pages.size, 3));
    });
}

// test_map.py runs this, with other_card.c between the library and libibverbs.
struct OtherCard : Memory {};

TEST_F(OtherCard, PagesThatItHasRegisteredStayWhereTheyAre) {
    ibv_device other_device{};
    ibv_context other_context{&other_device};
    ibv_pd other_pd{&other_context};
    const Pages pages{4};
    const auto register_with_other = [&] {
        return own(ibv_reg_mr_iova2(&other_pd, pages.data, pages.size, 0, all_access), ibv_dereg_mr);
    };
    auto theirs = register_with_other();
    auto ours = make_mr(pages.data, pages.size);
    EXPECT_FALSE(is_shared(pages.data));
    ours.reset();
    theirs.reset();
    EXPECT_TRUE(ibv_reg_mr_iova2(&other_pd, nullptr, page, 0, all_access) == nullptr && errno == EFAULT);

    ours = make_mr(pages.data, pages.size);
    EXPECT_TRUE(is_shared(pages.data));
    theirs = register_with_other();
    ours.reset();
    EXPECT_TRUE(is_shared(pages.data));
    theirs.reset();
    expect_ordinary(pages, Data(pages.size));
}

TEST_F(Memory, NothingMovesWhileDirectIoMayBeInFlight) {
    aio_context_t aio = 0;
    ASSERT_EQ(syscall(SYS_io_setup, 1, &aio), 0);
    const Pages pages{4};
    const auto mr = make_mr(pages.data, pages.size);
    EXPECT_FALSE(is_shared(pages.data));
    syscall(SYS_io_destroy, aio);
}

TEST_F(Memory, TheProgramsFilesAreNotTakenForClosedDescriptors) {
    map_test::in_own_process([](map_test::Fresh& own) {
        std::vector<int> numbers = map_test::descriptors_of("pvroce-memory");
        EXPECT_EQ(numbers.empty(), !own.maps);
        std::ranges::copy(map_test::descriptors_of("/smaps"), std::back_inserter(numbers));
        const int file = memfd_create("theirs", 0);
        const Data contents = pattern(4 * size, 9);
        ASSERT_GT(write(file, contents.data(), contents.size()), 0);
        for (const int number : numbers) dup2(file, number);
        const auto are_open = [&] {
            return std::ranges::all_of(numbers, [&](int fd) { return lseek(fd, 0, SEEK_END) == std::ssize(contents); });
        };

        const Pages pages{4};
        auto fresh = own.make_mr(pages.data, pages.size);
        EXPECT_EQ(is_shared(pages.data), own.maps);
        own.expect_writable(pages.data, pages.size, *fresh, 1);
        own.expect_writable(own.target.data, size, *own.make_mr(own.target.data, size), 2);
        map_test::expect_child_gets_a_copy(own.target, 2);
        EXPECT_TRUE(succeeded(in_child(are_open)));
        fresh.reset();
        own.source_mr.reset();
        own.target_mr.reset();
        expect_ordinary(own.target, pattern(size, 2));
        EXPECT_TRUE(are_open());
        EXPECT_EQ(bytes(Pages{contents.size() / page, PROT_READ, MAP_SHARED, file}.data, contents.size()), contents);
    });
}

TEST_F(Memory, AMappingKeepsTheFlagsThatItHadBeforeRegistration) {
    constexpr int lock = -1;
    for (const int advice : {lock, MADV_DONTFORK, MADV_WIPEONFORK, MADV_DONTDUMP, MADV_HUGEPAGE, MADV_NOHUGEPAGE,
                             MADV_SEQUENTIAL, MADV_RANDOM, MADV_MERGEABLE}) {
        SCOPED_TRACE(advice);
        const Pages pages{8};
        map_test::fill(pages, 1);
        // Not every kernel has every advice.
        advice == lock ? mlock(pages.data, pages.size) : madvise(pages.data, pages.size, advice);
        const std::string before = map_test::flags_of(pages.data);
        auto mr = make_mr(pages.data + page, 6 * page);
        const std::string during = map_test::flags_of(pages.data + page);
        for (const char* const flag : {" lo", " dc", " wf", " dd", " hg", " nh", " sr", " rr"})
            EXPECT_EQ(during.find(flag) == std::string::npos, before.find(flag) == std::string::npos) << during;
        mr.reset();
        EXPECT_EQ(map_test::flags_of(pages.data + page), before);
        EXPECT_EQ(mapping_of(pages.data), mapping_of(pages.data + pages.size - 1));
        EXPECT_TRUE(map_test::holds(pages, 1));
    }
}

TEST_F(Memory, AMappingKeepsTheFlagsThatItGetsWhileRegistered) {
    for (const bool has_thread : {false, true}) {
        const Pages pages{8};
        auto mr = make_mr(pages.data, pages.size);
        ASSERT_EQ(is_shared(pages.data), maps);
        const std::jthread other = has_thread ? map_test::idle_thread() : std::jthread{};
        for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP, MADV_RANDOM})
            ASSERT_EQ(madvise(pages.data, pages.size, advice), 0);
        ASSERT_EQ(mlock(pages.data, pages.size), 0);
        if (has_thread) {
            EXPECT_TRUE(succeeded(in_child([&] { return msync(pages.data, page, MS_ASYNC) != 0; })));
        }
        mr.reset();
        for (const char* const flag : {" lo", " dc", " dd", " rr"})
            EXPECT_NE(map_test::flags_of(pages.data).find(flag), std::string::npos) << flag;
    }
}

TEST_F(Memory, AProgramGoesOnHandlingItsOwnFaults) {
    const Pages pages{4};
    map_test::fill(pages, 1);
    const auto faults = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY));
    uffdio_api api{UFFD_API};
    uffdio_register range{{address_of(pages.data), pages.size}, UFFDIO_REGISTER_MODE_MISSING};
    ASSERT_TRUE(ioctl(faults, UFFDIO_API, &api) == 0 && ioctl(faults, UFFDIO_REGISTER, &range) == 0);
    expect_writable(pages.data, pages.size, *make_mr(pages.data, pages.size), 2);
    EXPECT_NE(map_test::flags_of(pages.data).find(" um"), std::string::npos);
    close(faults);
}

TEST_F(Memory, APoolIsOneMappingAgainWhenItsMrsHaveGone) {
    for (const bool has_thread : {false, true}) {
        Pages pool{1024};
        map_test::fill(pool, 1);
        const std::jthread other = has_thread ? map_test::idle_thread() : std::jthread{};
        const size_t before = map_test::mapping_count();
        for (size_t i = 0; i < 100; ++i) {
            const auto first = make_mr(pool.data + i * 37 % 1000 * page, 4 * page);
            const auto overlapping = make_mr(pool.data + (i * 37 % 1000 + 2) * page, 4 * page);
        }
        EXPECT_LE(map_test::mapping_count(), before + 2);
        EXPECT_TRUE(map_test::holds(pool, 1));
        void* const grown = mremap(pool.data, pool.size, 2 * pool.size, MREMAP_MAYMOVE);
        ASSERT_NE(grown, MAP_FAILED);
        pool.data = static_cast<uint8_t*>(grown);
        pool.size *= 2;
    }
}

TEST_F(Memory, PagesThatLeaveAmongThreadsAreMendedOnceThoseHaveEnded) {
    const Pages pool{12};
    map_test::fill(pool, 1);
    auto mr = make_mr(pool.data + page, 8 * page);
    {
        const std::jthread other = map_test::idle_thread();
        mr.reset();
        EXPECT_FALSE(is_shared(pool.data + page));
    }
    await_single_thread();
    target_mr.reset();
    EXPECT_EQ(mapping_of(pool.data), mapping_of(pool.data + pool.size - 1));
    expect_ordinary(pool, pattern(pool.size, 1));
}

TEST_F(Memory, SharedMemoryDoesNotPileUpAsAnAllocatorReusesPages) {
    const Pages pages{16};
    const size_t before = map_test::bytes_in_shared_memory();
    const std::jthread other = map_test::idle_thread();
    for (uint32_t round = 0; round < 20; ++round) {
        map_test::fill(pages, round);
        (void)make_mr(pages.data, pages.size);
        madvise(pages.data, pages.size, MADV_DONTNEED);
    }
    EXPECT_EQ(map_test::bytes_in_shared_memory(), before);
}

TEST_F(Memory, NothingIsLeftOfMrsWhosePagesWereUnmappedOrWhoseDeviceWasClosed) {
    map_test::in_own_process([](map_test::Fresh& own) {
        const size_t mappings = map_test::mapping_count();
        const size_t held = map_test::bytes_in_shared_memory();
        for (int i = 0; i < 20; ++i) {
            auto pages = std::make_unique<Pages>(16);
            const auto mr = own.make_mr(pages->data, pages->size);
            pages.reset();
        }
        EXPECT_LE(map_test::mapping_count(), mappings + 2);
        EXPECT_EQ(map_test::bytes_in_shared_memory(), held);
        own.context.reset();
        EXPECT_EQ(map_test::descriptors_of("pvroce-memory"), std::vector<int>{});
        EXPECT_EQ(map_test::descriptors_of("maps"), std::vector<int>{});
        expect_ordinary(own.target, Data(size));
    });
}

TEST_F(Memory, PagesThatAreMovedAndGrownUnderAnMrComeBackOrdinary) {
    Pages pages{8};
    auto mr = make_mr(pages.data, pages.size);
    void* const grown = mremap(pages.data, pages.size, 4 * pages.size, MREMAP_MAYMOVE);
    ASSERT_NE(grown, MAP_FAILED);
    pages.data = static_cast<uint8_t*>(grown);
    pages.size *= 4;
    map_test::fill(pages, 1);
    mr.reset();
    EXPECT_EQ(mapping_of(pages.data), mapping_of(pages.data + pages.size - 1));
    expect_ordinary(pages, pattern(pages.size, 1));
}

}  // namespace verbs
