// RC on a link that loses and repeats chosen packets.
#include "tests/support/rig.hpp"

namespace pvroce::test {
namespace {

using Psns = std::vector<u32>;

Psns psns(const std::vector<Frame>& frames) {
    Psns all;
    for (const Frame& frame : frames) all.push_back(frame.psn());
    return all;
}

// Drops the first `times` frames that match.
template <class Match>
auto dropping(int times, Match matches) {
    return [times, matches](const Frame& frame) mutable { return !matches(frame) || times-- <= 0; };
}

bool is_response(const Frame& frame) { return frame.headers.info().is_response(); }

constexpr Duration ack_timeout = 4096ns * (1 << 18);

}  // namespace

struct Recovery : Pair {
    void post_read(u32 offset, u32 size, u64 id = 0) {
        client.send(rdma(PVRDMA_WR_RDMA_READ, server.buffer.address(offset), server.buffer.key, id),
                    {client.buffer.sge(offset, size)});
    }
    void post_write(u32 offset, u32 size, u64 id = 0) {
        client.send(rdma(PVRDMA_WR_RDMA_WRITE, server.buffer.address(offset), server.buffer.key, id),
                    {client.buffer.sge(offset, size)});
    }
    void connect_at(u32 psn) {
        connect(client, server, [psn](abi::QpAttributes& attributes) { attributes.sq_psn = attributes.rq_psn = psn; });
    }
};

TEST_F(Recovery, ASendReplayedAtThePsnWrapIsAcknowledgedNotDelivered) {
    connect_at(0xfffffe);
    for (u64 id = 0; id < 3; ++id) server.expect(id, {});
    client.send(request(PVRDMA_WR_SEND), {});
    client.send(request(PVRDMA_WR_SEND), {});
    settle();
    b.sent.clear();
    deliver(a.sent.at(1).bytes);
    ASSERT_EQ(psns(b.sent), Psns{0xffffff});
    EXPECT_EQ(b.sent[0].headers.syndrome, wire::syndrome::ack);
    EXPECT_EQ(b.sent[0].headers.msn, 2U);
    EXPECT_EQ(server.statuses(), Statuses(2, success));
}

TEST_F(Recovery, AReadCrossesThePsnWrapAndCanBeReplayed) {
    connect_at(0xfffffe);
    server.write(0, pattern(4 * mtu, 1));
    post_read(0, 4 * mtu);
    settle();
    deliver(a.sent.at(0).bytes);
    EXPECT_EQ(psns(b.sent), (Psns{0xfffffe, 0xffffff, 0, 1, 0xfffffe, 0xffffff, 0, 1}));
    EXPECT_EQ(client.statuses(), Statuses{success});
    EXPECT_EQ(client.read(0, 4 * mtu), pattern(4 * mtu, 1));
}

TEST_F(Recovery, ADuplicateReadDoesNotDisturbAWriteInProgress) {
    using enum Operation;
    connect(client, server);
    const Data data = pattern(3 * mtu, 2);
    const auto part = [&data](u32 index) { return ConstBytes{data}.subspan(index * mtu, mtu); };
    const wire::Headers read{
        .psn = Psn{first_psn}, .rkey = server.buffer.key, .length = 3 * mtu, .address = server.buffer.address()};
    inject(client, server, read_request, read);
    inject(client, server, write_first,
           {.psn = Psn{first_psn + 3},
            .rkey = server.buffer.key,
            .length = 3 * mtu,
            .address = server.buffer.address(8192)},
           part(0));
    inject(client, server, read_request, read);
    inject(client, server, write_middle, {.psn = Psn{first_psn + 4}}, part(1));
    inject(client, server, write_last, {.ack_request = true, .psn = Psn{first_psn + 5}}, part(2));
    EXPECT_EQ(operations(b.sent),
              (Operations{read_response_first, read_response_middle, read_response_last, read_response_first,
                          read_response_middle, read_response_last, acknowledge}));
    EXPECT_EQ(b.sent.back().headers.syndrome, wire::syndrome::ack);
    EXPECT_EQ(b.sent.back().psn(), first_psn + 5);
    EXPECT_EQ(server.read(8192, 3 * mtu), data);
}

TEST_F(Recovery, AnAckBeyondAnUnansweredReadReissuesIt) {
    connect(client, server);
    server.write(4096, pattern(2500, 3));
    link = dropping(3, [](const Frame& frame) { return frame.headers.info().kind == wire::Kind::read_response; });
    post_write(0, 8, 1);
    post_read(4096, 2500, 2);
    post_write(8, 8, 3);
    settle();
    ASSERT_GE(a.sent.size(), 4U);
    EXPECT_EQ(a.sent[3].headers, a.sent[1].headers);
    std::vector<u64> ids;
    for (const abi::Cqe& entry : client.completions()) ids.push_back(entry.status == success ? entry.wr_id : 0);
    EXPECT_EQ(ids, (std::vector<u64>{1, 2, 3}));
    EXPECT_EQ(client.read(4096, 2500), pattern(2500, 3));
}

TEST_F(Recovery, LostMiddleResponsesAreAskedForFromTheGap) {
    connect(client, server);
    server.write(0, pattern(5000, 4));
    link = [first = dropping(1, [](const Frame& frame) { return is_response(frame) && frame.psn() == first_psn + 1; }),
            second = dropping(2, [](const Frame& frame) {
                return is_response(frame) && frame.psn() == first_psn + 3;
            })](const Frame& frame) mutable { return first(frame) && second(frame); };
    post_read(0, 5000);
    settle();
    ASSERT_EQ(psns(a.sent), (Psns{first_psn, first_psn + 1, first_psn + 3}));
    EXPECT_EQ(a.sent[2].headers.address, server.buffer.address(3 * mtu));
    EXPECT_EQ(a.sent[2].headers.length, 5000 - 3 * mtu);
    EXPECT_EQ(client.statuses(), Statuses{success});
    EXPECT_EQ(client.read(0, 5000), pattern(5000, 4));
}

struct RestartedResponse : Recovery, testing::WithParamInterface<Operation> {};
INSTANTIATE_TEST_SUITE_P(, RestartedResponse,
                         testing::Values(Operation::read_response_only, Operation::read_response_last));

TEST_P(RestartedResponse, IsAcceptedWhateverItsPacketType) {
    connect(client, server);
    link = [](const Frame&) { return false; };
    post_read(0, 2 * mtu + 5);
    settle();
    const Data data = pattern(2 * mtu + 5, 5);
    inject(server, client, Operation::read_response_first, {.psn = Psn{first_psn}}, ConstBytes{data}.first(mtu));
    inject(server, client, Operation::read_response_first, {.psn = Psn{first_psn + 1}},
           ConstBytes{data}.subspan(mtu, mtu));
    inject(server, client, GetParam(), {.psn = Psn{first_psn + 2}}, ConstBytes{data}.last(5));
    EXPECT_EQ(client.statuses(), Statuses{success});
    EXPECT_EQ(client.read(0, data.size()), data);
}

TEST_F(Recovery, ResentAtomicsAreAnsweredFromMemoryNotRunAgain) {
    connect(client, server);
    client.write(0, Data(16, 0xff));
    link = dropping(2, is_response);
    for (const u64 offset : {0, 8}) {
        client.send(atomic(PVRDMA_WR_ATOMIC_FETCH_AND_ADD, server.buffer.address(), server.buffer.key, 1),
                    {client.buffer.sge(offset, 8)});
    }
    pass(1s);
    EXPECT_EQ(psns(b.sent), (Psns{first_psn, first_psn + 1, first_psn, first_psn + 1}));
    EXPECT_EQ(client.statuses(), Statuses(2, success));
    EXPECT_EQ(client.read(0, 16), copy_of(bytes_of(std::array<u64, 2>{0, 1})));
    EXPECT_EQ(server.read(0, 8), copy_of(bytes_of(u64{2})));
}

TEST_F(Recovery, AGapDrawsOneNakAndTheSenderResumesThere) {
    connect(client, server);
    client.write(0, pattern(6000, 6));
    link = dropping(1, [](const Frame& frame) { return frame.psn() == first_psn + 2; });
    post_write(0, 6000);
    settle();
    ASSERT_EQ(psns(b.sent), (Psns{first_psn + 2, first_psn + 5}));
    EXPECT_EQ(b.sent[0].headers.syndrome, wire::syndrome::sequence_error);
    EXPECT_EQ(a.sent.at(6).psn(), first_psn + 2);
    EXPECT_EQ(server.read(0, 6000), pattern(6000, 6));
}

struct ZeroLength : Recovery, testing::WithParamInterface<u32> {};
INSTANTIATE_TEST_SUITE_P(, ZeroLength,
                         testing::Values(PVRDMA_WR_SEND, PVRDMA_WR_RDMA_WRITE, PVRDMA_WR_RDMA_WRITE_WITH_IMM,
                                         PVRDMA_WR_RDMA_READ));

TEST_P(ZeroLength, NeedsNoKeyAndTakesOnePsn) {
    connect(client, server);
    server.expect(1, {});
    server.expect(2, {});
    link = dropping(1, is_response);
    client.send(rdma(GetParam(), 0, {}), {});
    pass(1s);
    EXPECT_EQ(client.statuses(), Statuses{success});
    EXPECT_EQ(psns(a.sent), Psns(2, first_psn));
    EXPECT_EQ(b.driver.command(abi::QueryQp{server.qp.handle}).rq_psn, first_psn + 1);
    const bool receives = GetParam() == PVRDMA_WR_SEND || GetParam() == PVRDMA_WR_RDMA_WRITE_WITH_IMM;
    EXPECT_EQ(server.statuses(), Statuses(receives ? 1 : 0, success));
}

struct ReceiverNotReady : Recovery {
    // The RNR delay, 81.92 ms, is far longer than the ACK timeout, 1 ms.
    void send_with(u8 rnr_retry) {
        connect(client, server, [rnr_retry](abi::QpAttributes& attributes) {
            attributes.rnr_retry = rnr_retry;
            attributes.min_rnr_timer = 26;
            attributes.timeout = 8;
        });
        client.send(request(PVRDMA_WR_SEND), {});
        pass(2s);
        for (std::size_t i = 1; i < a.sent.size(); ++i) EXPECT_EQ(a.sent[i].sent - a.sent[i - 1].sent, 81'920us);
        EXPECT_EQ(b.sent.at(0).headers.syndrome, 0x3a);
    }
};

TEST_F(ReceiverNotReady, NoRetryMeansOneAttempt) {
    send_with(0);
    EXPECT_EQ(a.sent.size(), 1U);
    EXPECT_EQ(client.statuses(), Statuses{PVRDMA_WC_RNR_RETRY_EXC_ERR});
}

TEST_F(ReceiverNotReady, TwoRetriesMeanThreeAttempts) {
    send_with(2);
    EXPECT_EQ(a.sent.size(), 3U);
    EXPECT_EQ(client.statuses(), Statuses{PVRDMA_WC_RNR_RETRY_EXC_ERR});
}

TEST_F(ReceiverNotReady, SevenWaitsUntilAReceiveAppears) {
    send_with(7);
    EXPECT_EQ(a.sent.size(), 25U);
    EXPECT_EQ(client.statuses(), Statuses{});
    server.expect(1, {});
    pass(82ms);
    EXPECT_EQ(client.statuses(), Statuses{success});
}

TEST_F(Recovery, ASilentPeerGetsAllOfItsTimeAndNoMore) {
    connect(client, server, [](abi::QpAttributes& attributes) { attributes.retry_count = 2; });
    link = [](const Frame&) { return false; };
    post_write(0, 8);
    post_write(0, 8);
    pass(3 * ack_timeout - 1ns);
    EXPECT_EQ(client.statuses(), Statuses{});
    EXPECT_LT(std::ranges::count(psns(a.sent), first_psn), 19);
    pass(1ns);
    EXPECT_EQ(client.statuses(), (Statuses{PVRDMA_WC_RETRY_EXC_ERR, flushed}));
    EXPECT_EQ(client.state(), abi::QpState::error);
}

TEST_F(Recovery, ALostTailIsRepairedLongBeforeTheTimeoutWithoutARetry) {
    connect(client, server, [](abi::QpAttributes& attributes) { attributes.retry_count = 0; });
    link = dropping(1, [](const Frame& frame) { return frame.operation() == Operation::write_last; });
    post_write(0, 3000);
    pass(5ms);
    EXPECT_EQ(client.statuses(), Statuses{success});
}

// The test stands in for a peer that knows one form of a FLUSH's ICRC, and so may drop the request in silence.
struct FlushIcrc : Recovery {
    FlushIcrc() {
        connect(client, server, [](abi::QpAttributes& attributes) { attributes.retry_count = 0; });
        // Room for inline data is what marks a host program's queue, and only that may hold a FLUSH.
        a.adapter.find(client.qp.number)->sq.max_inline = 1;
        link = [](const Frame&) { return false; };
    }

    void post_flush() {
        client.send(request(abi::wr_flush), {});
        settle();
    }
    void wait_for_resend() {
        const std::size_t before = a.sent.size();
        for (int step = 0; step < 10'000 && a.sent.size() == before; ++step) pass(10us);
    }
    void answer(Operation operation, u32 psn, u8 syndrome = wire::syndrome::ack) {
        inject(server, client, operation, {.syndrome = syndrome, .psn = Psn{psn}});
    }
    // A letter for each frame that has been sent since the last call: S for the standard ICRC, and R for Soft-RoCE's.
    std::string forms() {
        std::string letters;
        for (const Frame& frame : std::exchange(a.sent, {})) {
            const ConstBytes covered{&frame.bytes[wire::ethernet_size], &frame.bytes.end()[-4]};
            letters += wire::icrc(covered) == load<u32>(covered.data() + covered.size()) ? 'S' : 'R';
        }
        return letters;
    }
};

TEST_F(FlushIcrc, ResendsAlternateAndTheLastFormIsKept) {
    post_flush();
    for (int resends = 0; resends < 3; ++resends) wait_for_resend();
    EXPECT_EQ(forms(), "SRSR");
    answer(Operation::read_response_only, first_psn);
    EXPECT_EQ(client.statuses(), Statuses{success});

    post_write(0, 4);
    post_flush();
    EXPECT_EQ(forms(), "SR");
}

TEST_F(FlushIcrc, TheLossOfAnEarlierPacketChangesNothing) {
    post_write(0, 4);
    post_flush();
    answer(Operation::acknowledge, first_psn, wire::syndrome::sequence_error);
    EXPECT_EQ(forms(), "SSSS");
    answer(Operation::acknowledge, first_psn + 1, wire::syndrome::sequence_error);
    EXPECT_EQ(forms(), "R");
}

TEST_F(Recovery, ATimeoutOfZeroNeverResends) {
    connect(client, server, [](abi::QpAttributes& attributes) { attributes.timeout = 0; });
    link = [](const Frame&) { return false; };
    post_write(0, 8);
    pass(1h);
    EXPECT_EQ(a.sent.size(), 1U);
    EXPECT_EQ(client.statuses(), Statuses{});
}

TEST_F(Recovery, ARequestRewrittenBeforeItsResendFails) {
    connect(client, server);
    link = [](const Frame&) { return false; };
    post_write(0, 8);
    post_write(0, 8);
    settle();
    store(client.qp.sq.slot(0) + sizeof(abi::SendWqe), client.buffer.sge(0, 5000));
    pass(1s);
    EXPECT_EQ(client.statuses(), (Statuses{PVRDMA_WC_LOC_QP_OP_ERR, flushed}));
    EXPECT_EQ(a.errors(Cause::request_changed), 1U);
}

}  // namespace pvroce::test
