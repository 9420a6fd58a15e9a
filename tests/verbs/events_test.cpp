// Completion channels and async events.
#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <random>

#include "tests/verbs/fixture.hpp"

namespace verbs {

struct Events : Loopback {
    [[nodiscard]] bool take_cq_event(int milliseconds = 20'000) const {
        ibv_cq* cq = nullptr;
        void* cq_context = nullptr;
        if (!readable(channel->fd, milliseconds) || ibv_get_cq_event(channel.get(), &cq, &cq_context) != 0)
            return false;
        ibv_ack_cq_events(cq, 1);
        return cq == server_cq.get();
    }

    void send(unsigned flags) const {
        ibv_send_wr wr = request(IBV_WR_SEND);
        wr.send_flags |= flags;
        post(client.get(), wr, {});
        await(client_cq.get());
    }

    // Arms, polls until empty and sleeps, against sends at random times.
    void never_stalls(int solicited_only) const {
        constexpr int messages = 2000;
        for (int i = 0; i < 16; ++i) expect(server.get(), {});
        const std::jthread sender{[this] {
            std::minstd_rand chance;
            for (int i = 0; i < messages; ++i) {
                if (chance() % 2 == 0) std::this_thread::sleep_for(chance() % 50 * 1us);
                send(IBV_SEND_SOLICITED);
            }
        }};
        for (int received = 0; received < messages;) {
            ibv_req_notify_cq(server_cq.get(), solicited_only);
            for (ibv_wc completion{}; ibv_poll_cq(server_cq.get(), 1, &completion) == 1; ++received)
                expect(server.get(), {});
            ASSERT_TRUE(received == messages || take_cq_event());
        }
    }
};

TEST_F(Events, NoWakeUpIsLost) { never_stalls(0); }
TEST_F(Events, NoSolicitedWakeUpIsLost) { never_stalls(1); }

TEST_F(Events, EachArmGivesOneEventAndErrorsCountAsSolicited) {
    for (int i = 0; i < 5; ++i) expect(server.get(), {});
    ibv_req_notify_cq(server_cq.get(), 0);
    send(0);
    send(0);
    EXPECT_TRUE(take_cq_event());
    EXPECT_FALSE(take_cq_event(50));
    ibv_req_notify_cq(server_cq.get(), 1);
    send(0);
    EXPECT_FALSE(take_cq_event(50));
    move_to(server.get(), IBV_QPS_ERR);
    EXPECT_TRUE(take_cq_event());
}

TEST_F(Events, DescriptorsHonourNonblockAndForgetDestroyedObjects) {
    ibv_req_notify_cq(server_cq.get(), 0);
    expect(server.get(), {});
    EXPECT_EQ(write_to(0, 0, Data(8)), IBV_WC_REM_ACCESS_ERR);
    ASSERT_TRUE(readable(channel->fd, 20'000) && readable(context->async_fd, 20'000));
    server.reset();
    server_cq.reset();
    for (const int fd : {channel->fd, context->async_fd}) {
        EXPECT_FALSE(readable(fd));
        fcntl(fd, F_SETFL, O_NONBLOCK);
    }
    ibv_cq* cq = nullptr;
    void* cq_context = nullptr;
    ibv_async_event event{};
    EXPECT_TRUE(ibv_get_cq_event(channel.get(), &cq, &cq_context) == -1 && errno == EAGAIN);
    EXPECT_TRUE(ibv_get_async_event(context.get(), &event) == -1 && errno == EAGAIN);
}

TEST_F(Events, DestroyWaitsForTheAcknowledgement) {
    ASSERT_EQ(write_to(0, 0, Data(8)), IBV_WC_REM_ACCESS_ERR);
    ibv_async_event event{};
    ASSERT_EQ(ibv_get_async_event(context.get(), &event), 0);
    EXPECT_EQ(event.event_type, IBV_EVENT_QP_ACCESS_ERR);
    EXPECT_EQ(event.element.qp, server.get());
    std::atomic<bool> destroyed{false};
    const std::jthread destroyer{[&] {
        server.reset();
        destroyed = true;
    }};
    std::this_thread::sleep_for(100ms);
    EXPECT_FALSE(destroyed);
    ibv_ack_async_event(&event);
}

TEST_F(Events, AnOverfullCqRaisesAnError) {
    const auto cq = make_cq(2);
    const auto qp = make_qp(cq.get());
    const auto peer = make_qp(server_cq.get());
    connect(qp.get(), peer.get());
    for (int i = 0; i <= cq->cqe; ++i) post(qp.get(), request(IBV_WR_RDMA_WRITE), {});
    EXPECT_EQ(next_event(), IBV_EVENT_CQ_ERR);
    EXPECT_EQ(next_event(), IBV_EVENT_QP_FATAL);
}

TEST_F(Events, AnSrqReportsItsLastWqeAndItsLimitOnceEach) {
    ibv_srq_init_attr shape{nullptr, {8, 1, 0}};
    const auto srq = own(ibv_create_srq(pd.get(), &shape), ibv_destroy_srq);
    const auto failing = make_qp(server_cq.get(), srq.get());
    const auto surviving = make_qp(server_cq.get(), srq.get());
    connect(failing.get(), make_qp(client_cq.get()).get());
    client = make_qp(client_cq.get());
    connect(client.get(), surviving.get());
    for (uint64_t id = 0; id < 6; ++id) {
        ibv_recv_wr wr{id};
        ibv_recv_wr* bad = nullptr;
        ASSERT_EQ(ibv_post_srq_recv(srq.get(), &wr, &bad), 0);
    }
    move_to(failing.get(), IBV_QPS_ERR);
    EXPECT_EQ(next_event(), IBV_EVENT_QP_LAST_WQE_REACHED);
    ibv_srq_attr limit{0, 0, 4};
    ASSERT_EQ(ibv_modify_srq(srq.get(), &limit, IBV_SRQ_LIMIT), 0);
    for (uint64_t id = 0; id < 6; ++id) {
        send(0);
        EXPECT_EQ(await(server_cq.get()).wr_id, id);
        EXPECT_EQ(next_event(0), id == 2 ? IBV_EVENT_SRQ_LIMIT_REACHED : -1);
    }
    EXPECT_EQ(ibv_destroy_srq(srq.get()), EBUSY);
}

TEST_F(Events, DestroyingSomeObjectsLeavesTheOthersEventsInOrder) {
    struct Failed {
        Owned<ibv_cq> cq;
        Owned<ibv_srq> srq;
        Owned<ibv_qp> qp;
    };
    // Each raises its SRQ's limit event, a completion event and its QP's last WQE event.
    const auto make_failed = [this] {
        ibv_srq_init_attr shape{nullptr, {2, 1, 0}};
        auto cq = make_cq(2, channel.get());
        auto srq = own(ibv_create_srq(pd.get(), &shape), ibv_destroy_srq);
        auto qp = make_qp(cq.get(), srq.get());
        const auto peer = make_qp(client_cq.get());
        connect(peer.get(), qp.get());
        ibv_recv_wr wr{};
        ibv_recv_wr* bad = nullptr;
        ibv_srq_attr limit{0, 0, 1};
        require(ibv_post_srq_recv(srq.get(), &wr, &bad) == 0 && ibv_modify_srq(srq.get(), &limit, IBV_SRQ_LIMIT) == 0,
                "the SRQ cannot be armed");
        ibv_req_notify_cq(cq.get(), 0);
        post(peer.get(), request(IBV_WR_SEND), {});
        await(client_cq.get());
        move_to(qp.get(), IBV_QPS_ERR);
        return std::make_unique<Failed>(Failed{std::move(cq), std::move(srq), std::move(qp)});
    };
    std::vector<std::unique_ptr<Failed>> all(30);
    std::ranges::generate(all, make_failed);
    for (size_t index = 0; index < all.size(); ++index) {
        if (index % 3 != 1) all[index].reset();
    }
    std::erase(all, nullptr);
    // It takes over handles that have had events.
    all.push_back(make_failed());

    for (const auto& each : all) {
        for (const void* const object : std::initializer_list<const void*>{each->srq.get(), each->qp.get()}) {
            ibv_async_event event{};
            ASSERT_TRUE(readable(context->async_fd) && ibv_get_async_event(context.get(), &event) == 0);
            ibv_ack_async_event(&event);
            const bool of_srq = event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED;
            ASSERT_EQ(of_srq ? static_cast<void*>(event.element.srq) : event.element.qp, object);
        }
        ibv_cq* cq = nullptr;
        void* cq_context = nullptr;
        ASSERT_TRUE(readable(channel->fd) && ibv_get_cq_event(channel.get(), &cq, &cq_context) == 0);
        ibv_ack_cq_events(cq, 1);
        ASSERT_EQ(cq, each->cq.get());
    }
    EXPECT_FALSE(readable(context->async_fd) || readable(channel->fd));
}

}  // namespace verbs
