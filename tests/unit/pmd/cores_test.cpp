// The daemon's own queues, on stepped cores: who waits for a full one, and what that costs.
#include <gtest/gtest.h>

#include "tests/support/program.hpp"

namespace pvroce::test {

using namespace std::chrono_literals;

struct Cores : testing::Test {
    static constexpr u32 size = 64 << 10;

    struct Side {
        Side(SteppedCores& cores, u8 number) : program{cores, memory, number} {}

        ProgramMemory memory;
        Program program;
        Mr mr = program.register_mr({memory.heap.data(), 16 * size}, Reach::mapped);
    };

    // A CQ whose QPs will be on that core.
    harness::DriverCq cq_on(Program& program, u32 core) {
        const std::optional<u32> stalled = std::exchange(cores.stalled, 1 - core);
        const harness::DriverCq cq = program.make_cq(16'384);
        EXPECT_EQ(program.core_of(program.make_qp(abi::QpType::rc, cq, cq, 1)), core);
        cores.stalled = stalled;
        return cq;
    }

    // With an ACK timeout of 1 ms, and no retry to spend.
    std::array<harness::DriverQp, 2> connect(const harness::DriverCq& near_cq, const harness::DriverCq& far_cq) {
        const std::array qps{near.program.make_qp(abi::QpType::rc, near_cq, near_cq, 1),
                             far.program.make_qp(abi::QpType::rc, far_cq, far_cq, 1)};
        abi::QpAttributes attributes = harness::attributes_towards({}, {}, {});
        attributes.path_mtu = abi::mtu_code(256);
        attributes.timeout = 8;
        attributes.retry_count = 0;
        near.program.connect(qps[0], far.program, qps[1].number, attributes);
        far.program.connect(qps[1], near.program, qps[0].number, attributes);
        return qps;
    }

    static void post(Side& from, const Side& to, harness::DriverQp& qp, u32 opcode, u32 length) {
        abi::SendWqe wqe{.opcode = opcode, .send_flags = abi::send_flag::signaled};
        wqe.wr.rdma = {reinterpret_cast<u64>(to.memory.heap.data()), raw(to.mr.key), {}};
        from.program.post(qp, wqe, std::array{sge_of({from.memory.heap.data(), length}, from.mr.key)});
    }

    static std::map<u32, u32> statuses(harness::DriverCq& cq) {
        std::map<u32, u32> counts;
        while (const auto entry = cq.poll()) ++counts[entry->status];
        return counts;
    }
    static std::map<u32, u32> successes(u32 count) { return {{PVRDMA_WC_SUCCESS, count}}; }

    SteppedCores& cores = SteppedCores::get();
    Side near{cores, 1};
    Side far{cores, 2};
};

// The parameter is the core of the far ends. The near ones are on core 0.
struct BusyQps : Cores, testing::WithParamInterface<u32> {
    harness::DriverCq near_cq = cq_on(near.program, 0);
    harness::DriverCq far_cq = cq_on(far.program, GetParam());
};
INSTANTIATE_TEST_SUITE_P(, BusyQps, testing::Values(0, 1));

TEST_P(BusyQps, SixteenThousandSpendNoRetryWhileTheyWaitTheirTurn) {
    constexpr u32 pairs = 8000;
    std::vector<std::array<harness::DriverQp, 2>> all;
    all.reserve(pairs);
    for (u32 count = 0; count < pairs; ++count) all.push_back(connect(near_cq, far_cq));
    // Each is longer than a quantum, so it waits again half way.
    for (auto& [one, other] : all) {
        post(near, far, one, PVRDMA_WR_RDMA_READ, 5000);
        post(far, near, other, PVRDMA_WR_RDMA_WRITE, 5000);
    }
    cores.turn_time = 20us;
    cores.pass(1min);
    EXPECT_EQ(statuses(near_cq), successes(pairs));
    EXPECT_EQ(statuses(far_cq), successes(pairs));
}

TEST_P(BusyQps, APeerThatIsReallySilentStillTimesOutOnTime) {
    auto [one, other] = connect(near_cq, far_cq);
    far.program.set_state(other, abi::QpState::error);
    post(near, far, one, PVRDMA_WR_RDMA_WRITE, 8);
    cores.pass(1ms);
    EXPECT_FALSE(near_cq.poll());
    cores.pass(100us);
    EXPECT_EQ(statuses(near_cq), (std::map<u32, u32>{{PVRDMA_WC_RETRY_EXC_ERR, 1}}));
}

TEST_F(Cores, AStalledCoreHoldsUpOnlyTheQpsThatSendToIt) {
    constexpr u32 pairs = 200;
    harness::DriverCq held_cq = cq_on(near.program, 0);
    harness::DriverCq free_cq = cq_on(near.program, 0);
    const harness::DriverCq stalled_cq = cq_on(far.program, 1);
    auto bystander = connect(free_cq, cq_on(far.program, 0));
    std::vector<std::array<harness::DriverQp, 2>> held;
    held.reserve(pairs);
    for (u32 count = 0; count < pairs; ++count) held.push_back(connect(held_cq, stalled_cq));

    cores.stalled = 1;
    for (auto& qps : held) post(near, far, qps[0], PVRDMA_WR_RDMA_WRITE, size);
    cores.pass(10s);
    post(near, far, bystander[0], PVRDMA_WR_RDMA_WRITE, 16 * size);
    cores.pass(1ms);
    EXPECT_EQ(statuses(free_cq), successes(1));
    EXPECT_FALSE(held_cq.poll());

    cores.stalled.reset();
    cores.pass(1s);
    EXPECT_EQ(statuses(held_cq), successes(pairs));
    EXPECT_EQ(far.program.device.counters.errors(Cause::core_overflow), 0U);
}

TEST_F(Cores, IdleClientsAreNotPolledAndTheirNextPostIsStillSeen) {
    cores.used = 1;

    std::vector<abi::Doorbells> doorbells(200);
    const rm::Handles<rm::Qp> no_qps{"QP", 1};
    std::deque<rm::Context> idle;
    harness::DriverCq cq = near.program.make_cq(4);
    auto [one, other] = connect(cq, far.program.make_cq(4));
    for (abi::Doorbells& own : doorbells) {
        const rm::ContextSetup setup{0, near.program.client.context().events(), &own};
        cores.watch(idle.emplace_back(near.program.device, cores, setup, no_qps), 0);
    }
    for (int round = 0; round < 2; ++round) {
        cores.pass(10ms);
        cores.pass(10ms);
        EXPECT_EQ(cores.core(0).contexts().polled(), pmd::ContextSet::always_polled);
        post(near, far, one, PVRDMA_WR_RDMA_WRITE, 8);
        cores.pass(10us);
        EXPECT_EQ(statuses(cq), successes(1));
    }
    for (rm::Context& client : idle) cores.unwatch(client, 0);
}

}  // namespace pvroce::test
