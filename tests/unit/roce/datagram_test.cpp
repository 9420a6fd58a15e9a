// UD, QP 1, and the choice of source address.
#include "tests/support/rig.hpp"

namespace pvroce::test {

struct Datagrams : testing::TestWithParam<abi::QpType>, Rig {
    Datagrams() {
        connect(client, server, [this](abi::QpAttributes& attributes) { attributes.qkey = qkey; });
    }

    void send(End& from, const End& to, u32 gid_index, u32 size, std::optional<u32> key = {}) {
        abi::SendWqe wqe = request(PVRDMA_WR_SEND);
        wqe.wr.ud.remote_qpn = raw(to.qp.number);
        wqe.wr.ud.remote_qkey = key.value_or(qkey);
        wqe.wr.ud.av.gid_index = static_cast<u8>(gid_index);
        store(wqe.wr.ud.av.dgid, to.node.address(gid_index % 3));
        store(wqe.wr.ud.av.dmac, to.node.device.mac);
        from.write(8192, pattern(size, size));
        from.send(wqe, {from.buffer.sge(8192, size)});
        settle();
    }

    const u32 qkey = GetParam() == abi::QpType::gsi ? abi::gsi_qkey : 0x11111111;
    End client{a, {.type = GetParam()}};
    End server{b, {.type = GetParam()}};
};
INSTANTIATE_TEST_SUITE_P(, Datagrams, testing::Values(abi::QpType::ud, abi::QpType::gsi));

TEST_P(Datagrams, OneThatIsTooLongIsDroppedAndTheNextArrives) {
    server.expect(1, {server.buffer.sge(0, 40 + 64)});
    server.expect(2, {server.buffer.sge(200, 40 + 64)});
    send(client, server, 0, 65);
    EXPECT_EQ(server.read(0, 400), Data(400));
    EXPECT_EQ(b.errors(Cause::receive_too_short), 1U);
    send(client, server, 0, 64);
    const auto entries = server.completions();
    ASSERT_EQ(entries.size(), 1U);
    EXPECT_EQ(entries[0].status, success);
    EXPECT_EQ(entries[0].wr_id, 1U);
    EXPECT_EQ(server.read(40, 64), pattern(64, 64));
}

TEST_P(Datagrams, TheGrhNamesTheSenderSoThatAReplyArrives) {
    for (const u32 index : {0, 1, 2}) {
        const bool ipv4 = index == 0;
        server.write(0, Data(200, 0x60));
        server.expect(1, {server.buffer.sge(0, 200)});
        send(client, server, index, 13);
        const abi::Cqe entry = server.completions().at(0);
        EXPECT_EQ(entry.byte_len, 53U);
        EXPECT_EQ(entry.wc_flags & PVRDMA_WC_GRH, PVRDMA_WC_GRH);
        EXPECT_EQ(entry.network_hdr_type, ipv4 ? 1 : 2);
        EXPECT_EQ(entry.src_qp, raw(client.qp.number));
        EXPECT_EQ(server.read(40, 13), pattern(13, 13));
        const u8* const grh = server.buffer.bytes.data();
        EXPECT_EQ(ipv4 ? Gid::from_ipv4(grh + 32) : load<Gid>(grh + 8), a.address(index));
        EXPECT_EQ(ipv4 ? Gid::from_ipv4(grh + 36) : load<Gid>(grh + 24), b.address(index));
        EXPECT_EQ(grh[0] >> 4, ipv4 ? 0 : 6);
        EXPECT_TRUE(!ipv4 || (grh[20] == 0x45 && wire::finish_checksum(wire::sum_words({grh + 20, 20})) == 0));

        client.expect(2, {client.buffer.sge(0, 200)});
        send(server, client, index, 7);
        EXPECT_EQ(client.statuses(), Statuses(2, success));
        EXPECT_EQ(server.statuses(), Statuses{success});
    }
}

TEST_P(Datagrams, AWrongQkeyOrNoReceiveIsCounted) {
    send(client, server, 0, 8);
    server.expect(1, {server.buffer.sge(0, 200)});
    send(client, server, 0, 8, 0x22222222);
    EXPECT_EQ(server.statuses(), Statuses{});
    EXPECT_EQ(b.errors(Cause::no_receive), 1U);
    EXPECT_EQ(b.errors(Cause::bad_qkey), 1U);
}

TEST_P(Datagrams, AFailedSendStopsOnlyTheSendQueue) {
    send(client, server, 9, 8);
    send(client, server, 0, 8);
    EXPECT_EQ(client.statuses(), (Statuses{PVRDMA_WC_LOC_QP_OP_ERR, flushed}));
    EXPECT_EQ(a.errors(Cause::bad_gid), 1U);
    EXPECT_EQ(client.state(), abi::QpState::sqe);
    client.expect(1, {client.buffer.sge(0, 200)});
    send(server, client, 0, 8);
    a.set_state(client.qp, abi::QpState::rts);
    send(client, server, 0, 4096);
    send(client, server, 0, 4097);
    EXPECT_EQ(client.statuses(), (Statuses{success, success, PVRDMA_WC_LOC_LEN_ERR}));
}

struct SourceGid : Pair, testing::WithParamInterface<u8> {};
INSTANTIATE_TEST_SUITE_P(, SourceGid, testing::Values(0, 1, 2));

TEST_P(SourceGid, FollowsTheIndex) {
    connect(client, server, [](abi::QpAttributes& attributes) { attributes.address.sgid_index = GetParam(); });
    client.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, {}), {});
    settle();
    wire::Packet packet;
    ASSERT_EQ(wire::parse(a.sent.at(0).bytes, packet), Cause::none);
    EXPECT_EQ(packet.source(), a.address(GetParam()));
    EXPECT_EQ(packet.dest(), b.address(GetParam()));
    EXPECT_EQ(client.statuses(), Statuses{success});
}

TEST_F(Pair, AnEmptyGidIndexIsRefused) {
    abi::QpAttributes attributes = harness::attributes_towards(b.device.mac, b.address(0), server.qp.number);
    attributes.address.sgid_index = 3;
    EXPECT_THROW(a.driver.bring_up(client.qp, attributes), std::system_error);
    EXPECT_EQ(a.errors(Cause::bad_gid), 1U);
    EXPECT_EQ(client.state(), abi::QpState::init);
}

TEST_F(Pair, APacketFromAnotherAddressIsDropped) {
    connect(client, server, [](abi::QpAttributes& attributes) { attributes.address.sgid_index = 1; });
    server.expect(1, {});
    inject(client, server, Operation::send_only, {.psn = Psn{first_psn}});
    EXPECT_EQ(server.statuses(), Statuses{});
    EXPECT_EQ(b.errors(Cause::wrong_address), 1U);
}

}  // namespace pvroce::test
