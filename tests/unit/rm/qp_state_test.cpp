// The QP state machine, and what each state does with posted work.
#include "emu/rm/qp_state.hpp"

#include "tests/support/rig.hpp"

namespace pvroce::test {

using abi::QpState;

struct StateMachine : Pair {
    std::string refusal(QpState from, u32 mask, const abi::QpAttributes& wanted) {
        rm::QpChange change;
        const rm::Refusal refused = rm::plan_change(a.device, abi::QpType::rc, {.state = from}, mask, wanted, change);
        return refused ? refused.failure().value().message : "";
    }
};

TEST_F(StateMachine, NamesWhatIsWrongWithAChange) {
    namespace bit = abi::qp_mask;
    constexpr u32 to_init = bit::state | bit::pkey_index | bit::port | bit::access;
    EXPECT_EQ(refusal(QpState::reset, to_init, {.state = QpState::init, .port = 1}), "");
    EXPECT_EQ(refusal(QpState::reset, bit::state, {.state = QpState::rts}), "going from RESET to RTS is not allowed");
    EXPECT_EQ(refusal(QpState::reset, bit::state | bit::port, {.state = QpState::init}),
              "going from RESET to INIT needs IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX");
    EXPECT_EQ(refusal(QpState::reset, to_init | bit::qkey, {.state = QpState::init}),
              "going from RESET to INIT cannot set IBV_QP_QKEY");
    EXPECT_EQ(refusal(QpState::reset, to_init, {.state = QpState::init, .port = 2}),
              "IBV_QP_PORT is 2, and must be from 1 to 1");
    EXPECT_EQ(refusal(QpState::rts, bit::state, {.state = QpState{99}}),
              "going from RTS to an unknown state is not allowed");
}

TEST_F(Connected, TheErrorStateFlushesEveryRequestInQueueOrder) {
    link = [](const Frame&) { return false; };
    client.expect(10, {client.buffer.sge(0, 8)});
    client.send(request(PVRDMA_WR_SEND, 1), {});
    client.send(request(PVRDMA_WR_SEND, 2, 0), {});
    settle();
    client.send(request(PVRDMA_WR_SEND, 3, 0), {});
    a.set_state(client.qp, QpState::error);
    client.send(request(PVRDMA_WR_SEND, 4, 0), {});
    settle();
    client.expect(11, {});
    settle();

    std::vector<u64> ids;
    for (const abi::Cqe& entry : client.completions()) {
        EXPECT_EQ(entry.status, flushed);
        EXPECT_EQ(entry.qp, client.qp.handle);
        ids.push_back(entry.wr_id);
    }
    EXPECT_EQ(ids, (std::vector<u64>{1, 2, 3, 10, 4, 11}));
    EXPECT_EQ(client.qp.sq.refresh_head(), 4U);
    EXPECT_EQ(client.qp.rq.refresh_head(), 2U);
}

TEST_F(Connected, AQpWorksAgainAfterReset) {
    client.send(request(PVRDMA_WR_SEND), {});
    server.send(request(PVRDMA_WR_SEND), {});
    settle();
    for (End* const end : {&client, &server}) {
        end->node.set_state(end->qp, QpState::reset);
        end->qp.sq.clear();
        end->qp.rq.clear();
    }
    connect(client, server);
    server.expect(7, {});
    client.send(request(PVRDMA_WR_SEND), {});
    pass(1s);
    EXPECT_EQ(client.statuses(), Statuses{success});
    EXPECT_EQ(server.statuses(), Statuses{success});
}

TEST_F(Connected, SqdFinishesStartedWorkAndHoldsTheRest) {
    link = [](const Frame&) { return false; };
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, {}), {});
    settle();
    a.driver.modify(client.qp, abi::qp_mask::state | abi::qp_mask::notify_drained,
                    {.state = QpState::sqd, .notify_drained = 1});
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, {}), {});
    settle();
    EXPECT_EQ(a.events(), Events{});
    link = [](const Frame&) { return true; };
    pass(1s);
    EXPECT_EQ(a.events(), Events{abi::Event::sq_drained});
    EXPECT_EQ(client.statuses(), Statuses{success});
    a.set_state(client.qp, QpState::rts);
    settle();
    EXPECT_EQ(client.statuses(), Statuses{success});
}

}  // namespace pvroce::test
