// A client whose copy waits for a page. The daemon has been started with tests/plugins/slow_pages.cpp.
#include <bit>
#include <future>

#include "tests/plugins/slow_pages.hpp"
#include "tests/verbs/fixture.hpp"

namespace verbs {

// The fixture's own context is the one that blocks.
struct BlockedPage : Loopback {
    static constexpr size_t mapped = slow_pages::start + slow_pages::size - slow_pages::gate_address;

    static slow_pages::Gate& map_gate() {
        void* const wanted = std::bit_cast<void*>(slow_pages::gate_address);
        require(mmap(wanted, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1,
                     0) == wanted,
                "cannot map the slow pages");
        return *static_cast<slow_pages::Gate*>(wanted);
    }

    BlockedPage() { gate.is_closed = 1; }
    BlockedPage(const BlockedPage&) = delete;
    BlockedPage& operator=(const BlockedPage&) = delete;
    ~BlockedPage() override {
        gate.is_closed = 0;
        slow_mr.reset();
        munmap(&gate, mapped);
    }

    // Waits until a copy is stuck, and then has a new client reuse the poll core's buffers many times.
    void expect_others_to_go_on() const {
        const auto deadline = std::chrono::steady_clock::now() + 60s;
        while (gate.has_waiter == 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(1ms);
        ASSERT_NE(gate.has_waiter, 0U);
        const OwnLoopback bystander;
        for (uint32_t seed = 100; seed < 110; ++seed) {
            const Data data = pattern(size, seed);
            ASSERT_EQ(bystander.write_to(address_of(bystander.target.data), bystander.target_mr->rkey, data),
                      IBV_WC_SUCCESS);
            ASSERT_EQ(bytes(bystander.target.data, size), data);
        }
    }

    static bool is_empty(ibv_cq* cq) {
        ibv_wc entry{};
        return ibv_poll_cq(cq, 1, &entry) == 0;
    }

    slow_pages::Gate& gate = map_gate();
    uint8_t* const slow = std::bit_cast<uint8_t*>(slow_pages::start);
    Owned<ibv_mr> slow_mr = make_mr(slow, size);
    const Data message = pattern(size, 1);
};

TEST_F(BlockedPage, ASendersPageDelaysNobodyElse) {
    std::ranges::copy(message, slow);
    post(client.get(), request(IBV_WR_RDMA_WRITE, address_of(target.data), target_mr->rkey), {sge(*slow_mr, 0, size)});
    expect_others_to_go_on();
    EXPECT_TRUE(is_empty(client_cq.get()));
    gate.is_closed = 0;
    EXPECT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(target.data, size), message);
}

TEST_F(BlockedPage, APeerWaitsForAReceiversPageAndSpendsNoRetry) {
    const OwnLoopback peer;
    const Owned<ibv_qp> sender = peer.make_qp(peer.client_cq.get());
    const Owned<ibv_qp> receiver = make_qp(server_cq.get());
    // The ACK timeout is 1 ms.
    ibv_qp_attr impatient = usual_settings(address(gid, 0), receiver->qp_num, IBV_MTU_1024, 8);
    impatient.retry_cnt = 0;
    bring_up(sender.get(), impatient);
    bring_up(receiver.get(), address(gid, 0), sender->qp_num);
    expect(receiver.get(), {sge(*slow_mr, 0, size)});
    std::ranges::copy(message, peer.source.data);
    post(sender.get(), request(IBV_WR_SEND), {sge(*peer.source_mr, 0, size)});
    expect_others_to_go_on();
    EXPECT_TRUE(is_empty(server_cq.get()));
    EXPECT_TRUE(is_empty(peer.client_cq.get()));
    gate.is_closed = 0;
    EXPECT_EQ(await(server_cq.get()).byte_len, size);
    EXPECT_EQ(bytes(slow, size), message);
    EXPECT_EQ(await(peer.client_cq.get()).status, IBV_WC_SUCCESS);
}

TEST_F(BlockedPage, AReadWaitsForThePageThatItFills) {
    std::ranges::copy(message, target.data);
    post(client.get(), request(IBV_WR_RDMA_READ, address_of(target.data), target_mr->rkey), {sge(*slow_mr, 0, size)});
    expect_others_to_go_on();
    EXPECT_TRUE(is_empty(client_cq.get()));
    gate.is_closed = 0;
    EXPECT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(slow, size), message);
}

TEST_F(BlockedPage, AnAtomicIsAppliedOnce) {
    ibv_send_wr add = request(IBV_WR_ATOMIC_FETCH_AND_ADD);
    add.wr.atomic = {address_of(slow), 5, 0, slow_mr->rkey};
    post(client.get(), add, {sge(*source_mr, 0, 8)});
    expect_others_to_go_on();
    gate.is_closed = 0;
    EXPECT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
    EXPECT_EQ(*reinterpret_cast<uint64_t*>(slow), 5U);
}

TEST_F(BlockedPage, ADeregistrationWaitsForTheCopy) {
    std::ranges::copy(message, source.data);
    post(client.get(), request(IBV_WR_RDMA_WRITE, address_of(slow), slow_mr->rkey), {sge(*source_mr, 0, 512)});
    expect_others_to_go_on();
    auto after_deregistering = std::async(std::launch::async, [this] {
        slow_mr.reset();
        return bytes(slow, 512);
    });
    expect_others_to_go_on();
    EXPECT_EQ(after_deregistering.wait_for(100ms), std::future_status::timeout);
    gate.is_closed = 0;
    EXPECT_EQ(after_deregistering.get(), bytes(message.data(), 512));
}

}  // namespace verbs
