// Frames that wait for the uplink.
#include <gtest/gtest.h>

#include "tests/support/program.hpp"

namespace pvroce::test {

using namespace std::chrono_literals;

// It takes frames only while it is open, and nothing comes back.
class GatedPort final : public pmd::Port {
public:
    GatedPort(rm::Cores& cores, const bool& is_open) : Port{cores, SteppedCores::most}, is_open_{is_open} {
        harness::or_throw(make_buffers(wire::buffer_size));
        up = true;
        mtu = 9000;
    }

    pmd::Burst receive(u32 /*queue*/, pmd::Burst /*room*/) override { return {}; }
    Link check_link() override { return {true, mtu}; }
    Totals totals() override { return {}; }

private:
    u32 send(u32 /*queue*/, pmd::Burst frames, bool /*expects_more*/) override {
        if (!is_open_) return 0;
        rte_pktmbuf_free_bulk(frames.data(), frames.size());
        return frames.size();
    }

    const bool& is_open_;
};

TEST(Uplink, WaitingInItsQueueOrBehindItSpendsNoRetry) {
    bool is_open = false;
    SteppedCores cores{[&is_open](rm::Cores& own) { return std::make_unique<GatedPort>(own, is_open); }};
    cores.used = 1;
    ProgramMemory memory;
    Program program{cores, memory, 1};
    const Bytes message{memory.heap.data(), 100'000};
    const Mr mr = program.register_mr(message, Reach::mapped);
    harness::DriverCq cq = program.make_cq(64);
    // Together they have more packets than the queue takes.
    constexpr u32 count = 16;
    for (u32 made = 0; made < count; ++made) {
        harness::DriverQp qp = program.make_qp(abi::QpType::rc, cq, cq, 1);
        abi::QpAttributes attributes =
            harness::attributes_towards({{2, 0, 0, 0, 0, 9}}, *Gid::parse("192.0.2.9"), Qpn{17});
        attributes.path_mtu = abi::mtu_code(1024);
        attributes.timeout = 8;
        attributes.retry_count = 0;
        program.bring_up(qp, attributes);
        program.post(qp, {.opcode = PVRDMA_WR_SEND}, std::array{sge_of(message, mr.key)});
    }
    cores.pass(400ms);
    EXPECT_FALSE(cq.poll());

    is_open = true;
    cores.pass(2s);
    for (u32 failed = 0; failed < count; ++failed) EXPECT_EQ(cq.poll().value().status, PVRDMA_WC_RETRY_EXC_ERR);
}

}  // namespace pvroce::test
