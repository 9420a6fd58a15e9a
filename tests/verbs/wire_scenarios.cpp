// Clients for the tests of faults, and of frames that another stack has made.
#include <arpa/inet.h>

#include "tests/verbs/fixture.hpp"

namespace verbs {

struct OnWire : Loopback {};

// Opens one page to $PEER's QP 0x42 through four QPs, and runs until a datagram of 3 bytes comes.
TEST_F(OnWire, Exposed) {
    ibv_gid peer{};
    ASSERT_EQ(inet_pton(AF_INET6, std::getenv("PEER"), peer.raw), 1);
    const Pages pages{3};
    const auto middle = make_mr(pages.data + page, page);
    const auto cq = make_cq(64);
    std::vector<Owned<ibv_qp>> qps;
    for (const ibv_qp_type type : {IBV_QPT_UD, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC}) {
        qps.push_back(make_qp(cq.get(), nullptr, type));
        bring_up(qps.back().get(), address(peer, std::stoi(std::getenv("GID"))), 0x42);
        std::printf("qp %u\n", qps.back()->qp_num);
    }
    for (int count = 0; count < 8; ++count) expect(qps[0].get(), {sge(*target_mr, 0, 256)});
    std::printf("region %lu %u\n", address_of(middle->addr), middle->rkey);
    std::fflush(stdout);

    const ibv_wc datagram = await(cq.get());
    EXPECT_EQ(datagram.status, IBV_WC_SUCCESS);
    EXPECT_EQ(datagram.byte_len, 40U + 3);
    EXPECT_EQ(bytes(pages.data, page), Data(page));
    EXPECT_EQ(bytes(pages.data + 2 * page, page), Data(page));
    EXPECT_EQ(write_to(address_of(target.data), target_mr->rkey, pattern(size, 1)), IBV_WC_SUCCESS);
}

// Each of these goes with the fault of its name in test_faults.py.
struct Faulted : Loopback {
    [[nodiscard]] ibv_wc_status write() const {
        return write_to(address_of(target.data), target_mr->rkey, pattern(100, 1));
    }
    [[nodiscard]] ibv_port_state port_state() const {
        ibv_port_attr port{};
        ibv_query_port(context.get(), 1, &port);
        return port.state;
    }
};

TEST_F(Faulted, ThirdWrite) {
    for (int count = 0; count < 5; ++count) {
        post(client.get(),
             request(count == 1 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, address_of(target.data), target_mr->rkey),
             {sge(*source_mr, 0, page)});
    }
    for (const ibv_wc_status status :
         {IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR})
        EXPECT_EQ(await(client_cq.get()).status, status);
}

TEST_F(Faulted, Receive) {
    expect(server.get(), {sge(*target_mr, 0, page)}, 7);
    post(client.get(), request(IBV_WR_SEND), {sge(*source_mr, 0, 8)});
    const ibv_wc received = await(server_cq.get());
    EXPECT_EQ(received.status, IBV_WC_LOC_LEN_ERR);
    EXPECT_EQ(received.wr_id, 7U);
    EXPECT_EQ(await(client_cq.get()).status, IBV_WC_REM_OP_ERR);
}

// The fixture has made two.
TEST_F(Faulted, ThirdMr) {
    EXPECT_EQ(ibv_reg_mr(pd.get(), source.data, page, 0), nullptr);
    EXPECT_EQ(errno, ENOMEM);
    EXPECT_NE(make_mr(source.data, page), nullptr);
}

TEST_F(Faulted, ThirdQp) {
    EXPECT_THROW(make_qp(client_cq.get()), std::runtime_error);
    EXPECT_NE(make_qp(client_cq.get()), nullptr);
}

TEST_F(Faulted, QpErrorAtAPacket) {
    EXPECT_EQ(write(), IBV_WC_SUCCESS);
    EXPECT_EQ(write(), IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(next_event(), IBV_EVENT_QP_FATAL);
}

TEST_F(Faulted, QpErrorWhileIdle) {
    std::printf("qp %u\n", server->qp_num);
    std::fflush(stdout);
    EXPECT_EQ(next_event(), IBV_EVENT_QP_FATAL);
    EXPECT_EQ(next_event(100), -1);
    expect(server.get(), {});
    EXPECT_EQ(await(server_cq.get()).status, IBV_WC_WR_FLUSH_ERR);
}

TEST_F(Faulted, PortFlap) {
    std::puts("ready");
    std::fflush(stdout);
    EXPECT_EQ(next_event(), IBV_EVENT_PORT_ERR);
    EXPECT_EQ(port_state(), IBV_PORT_DOWN);
    std::ranges::fill_n(source.data, 8, 1);
    post(client.get(), request(IBV_WR_RDMA_WRITE, address_of(target.data), target_mr->rkey), {sge(*source_mr, 0, 8)});
    std::this_thread::sleep_for(50ms);
    EXPECT_EQ(target.data[0], 0);
    std::puts("down");
    std::fflush(stdout);
    EXPECT_EQ(next_event(), IBV_EVENT_PORT_ACTIVE);
    EXPECT_EQ(port_state(), IBV_PORT_ACTIVE);
    EXPECT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
}

}  // namespace verbs
