// How long a transfer on the direct path holds on to a key that a work request can revoke.
#include <gtest/gtest.h>

#include "tests/support/program.hpp"

namespace pvroce::test {

using namespace std::chrono_literals;

// The parameter is a READ of the owner's memory, or the owner's WRITE from it.
struct DirectKeys : testing::TestWithParam<u32> {
    static constexpr u32 size = 1024;

    struct Side {
        Side(SteppedCores& cores, u8 number) : program{cores, memory, number} {}

        ProgramMemory memory;
        Program program;
        Bytes bytes{memory.heap.data(), size};
        harness::DriverCq cq = program.make_cq(8);
        harness::DriverQp qp = program.make_qp(abi::QpType::rc, cq, cq, 8);
    };

    static SteppedCores& one_core() {
        SteppedCores& stepped = SteppedCores::get();
        stepped.used = 1;
        stepped.allow_direct(true);
        return stepped;
    }

    DirectKeys() {
        const abi::QpAttributes attributes = harness::attributes_towards({}, {}, {});
        owner.program.connect(owner.qp, other.program, other.qp.number, attributes);
        other.program.connect(other.qp, owner.program, owner.qp.number, attributes);
        owner.program.post(owner.qp, owner.program.fast_registration(fast.key, owner.bytes), {});
        cores.pass(100us);
    }

    // Returns the side that posted it.
    Side& copy_from_owner() {
        const bool is_read = GetParam() == PVRDMA_WR_RDMA_READ;
        Side& poster = is_read ? other : owner;
        abi::SendWqe wqe{.opcode = GetParam(), .send_flags = abi::send_flag::signaled};
        wqe.wr.rdma = {
            reinterpret_cast<u64>((is_read ? owner : other).bytes.data()), raw(is_read ? fast.key : copied.key), {}};
        poster.program.post(poster.qp, wqe, std::array{sge_of(poster.bytes, is_read ? copied.key : fast.key)});
        cores.pass(100us);
        return poster;
    }

    SteppedCores& cores = one_core();
    Side owner{cores, 1};
    Side other{cores, 2};
    Mr fast = owner.program.make_region(queue::RegionKind::fast);
    Mr copied = other.program.register_mr(other.bytes, Reach::copied);
};
INSTANTIATE_TEST_SUITE_P(, DirectKeys, testing::Values(PVRDMA_WR_RDMA_READ, PVRDMA_WR_RDMA_WRITE));

// If it did, revoking the key would stop the poll core until the other program's page came.
TEST_P(DirectKeys, ACopyThatWaitsForOneProgramsPageHoldsNoKeyOfAnother) {
    // The first copy shows that this QP's bytes have to be staged, so the second stages them from the start.
    ASSERT_TRUE(copy_from_owner().cq.poll());
    std::ranges::fill(owner.bytes, 7);
    cores.blocks_for = [] { return 10ms; };
    Side& poster = copy_from_owner();
    cores.blocks_for = {};
    EXPECT_FALSE(poster.cq.poll());
    EXPECT_EQ(owner.program.client.regions.mrs().find(fast.handle)->users, 0U);

    cores.pass(1s);
    const std::optional<abi::Cqe> entry = poster.cq.poll();
    EXPECT_TRUE(entry && entry->status == PVRDMA_WC_SUCCESS);
    EXPECT_EQ(std::ranges::count(other.bytes, 7), size);
}

}  // namespace pvroce::test
