// A device that connects, by CM MADs over its QP 1, with the stock rping on the machine at 192.0.2.130.
#include "tests/backend/live_guest.hpp"

namespace pvroce::test {
namespace {

using wire::CmMessage;
using wire::Mad;
// Each end tells the other of a buffer, or that it may go on, in a message of this form.
struct Advert {
    u64 address;
    u32 key;
    u32 size;
};

class RpingEnd {
public:
    static constexpr u64 service = 0x0106'0000 + 7174;
    static constexpr u32 message_size = 65'000;

    explicit RpingEnd(u8 number) : guest_{number}, id_{0x1000U + number} { expect_advert(); }

    void connect() {
        namespace req = wire::cm::req;
        Mad request{CmMessage::req, id_};
        request.set(wire::cm::local_id, id_)
            .set(req::service, service)
            .set(req::guid, bytes_of(guest_.device().mac.guid()));
        request.set(req::qpn, raw(end_.qp.number)).set(req::responder_resources, 1).set(req::initiator_depth, 1);
        request.set(req::remote_cm_timeout, 20).set(req::local_cm_timeout, 20).set(req::cm_retries, 15);
        request.set(req::retry_count, 7).set(req::rnr_retry, 7).set(req::ack_timeout, 19).set(req::hop_limit, 64);
        request.set(req::pkey, abi::default_pkey).set(req::path_mtu, abi::mtu_code(4096)).set(req::both_lids, ~0U);
        request.set(req::local_gid, guest_.address.bytes).set(req::remote_gid, peer_.bytes);
        request.set(req::private_data, wire::IpHeader{guest_.address, peer_, 40'000}.bytes());
        mads_.send(request.bytes(), peer_);
        const Mad reply = await(CmMessage::rep);
        bring_up(reply.get(wire::cm::rep::qpn), reply.get(wire::cm::rep::starting_psn));
        mads_.send(answer(CmMessage::rtu).bytes(), peer_);
    }

    void accept() {
        const Mad request = await(CmMessage::req);
        ASSERT_EQ(request.get<u64>(wire::cm::req::service), service);
        bring_up(request.get(wire::cm::req::qpn), request.get(wire::cm::req::starting_psn));
        Mad reply = answer(CmMessage::rep);
        reply.set(wire::cm::rep::qpn, raw(end_.qp.number))
            .set(wire::cm::rep::responder_resources, 1)
            .set(wire::cm::rep::initiator_depth, 1);
        reply.set(wire::cm::rep::rnr_retry, 7).set(wire::cm::rep::guid, bytes_of(guest_.device().mac.guid()));
        mads_.send(reply.bytes(), peer_);
        await(CmMessage::rtu);
    }

    // The server READs the text, and WRITEs it back to another place.
    void ping(u32 seed) {
        Data text = pattern(message_size, seed);
        for (u8& letter : text) letter = 'a' + letter % 26;
        text.back() = 0;
        std::ranges::copy(text, end_.buffer.bytes.begin());
        for (const u32 offset : {0U, message_size}) {
            send_advert(
                {swap_bytes(end_.buffer.address(offset)), swap_bytes(raw(end_.buffer.key)), swap_bytes(message_size)});
            take_advert();
        }
        EXPECT_TRUE(std::ranges::equal(end_.buffer.bytes.subspan(message_size, message_size), text));
    }

    void pong() {
        for (const u32 opcode : {PVRDMA_WR_RDMA_READ, PVRDMA_WR_RDMA_WRITE}) {
            const Advert theirs = take_advert();
            end_.send(rdma(opcode, swap_bytes(theirs.address), Key{swap_bytes(theirs.key)}),
                      {end_.buffer.sge(0, swap_bytes(theirs.size))});
            ASSERT_EQ(end_.next().status, success);
            send_advert({});
        }
    }

    void disconnect() {
        mads_.send(answer(CmMessage::dreq).set(wire::cm::dreq::remote_qpn, peer_qpn_).bytes(), peer_);
        await(CmMessage::drep);
    }

    void await_disconnection() {
        await(CmMessage::dreq);
        mads_.send(answer(CmMessage::drep).bytes(), peer_);
        EXPECT_TRUE(eventually([this] { return guest_.served->offloaded()->counters().mads_sent == 2; }));
    }

private:
    static constexpr u32 inbox = 150'000;
    static constexpr u32 batch = 160'000;

    Mad await(CmMessage wanted) {
        for (;;) {
            const Mad mad = mads_.receive(60s).value().mad;
            if (mad.message() == CmMessage::rej)
                throw std::runtime_error{fmt::format("rejected: {}", mad.get(wire::cm::rej::reason))};
            if (mad.message() != wanted) continue;
            peer_id_ = mad.get(wire::cm::local_id);
            transaction_ = mad.transaction();
            return mad;
        }
    }

    [[nodiscard]] Mad answer(CmMessage type) const {
        return Mad{type, transaction_}.set(wire::cm::local_id, id_).set(wire::cm::remote_id, peer_id_);
    }

    // A CM message names the first PSN that its sender expects. Ours is 0.
    void bring_up(u32 qpn, u32 psn) {
        abi::QpAttributes attributes = harness::attributes_towards({}, peer_, Qpn{peer_qpn_ = qpn});
        attributes.sq_psn = psn;
        guest_.driver.bring_up(end_.qp, attributes);
    }

    void expect_advert() { end_.expect(0, {end_.buffer.sge(inbox, sizeof(Advert))}); }

    void send_advert(const Advert& advert) {
        store(&end_.buffer.bytes[batch], advert);
        end_.send(request(PVRDMA_WR_SEND, 0, 0), {end_.buffer.sge(batch, sizeof advert)});
    }

    Advert take_advert() {
        const abi::Cqe entry = end_.next();
        EXPECT_EQ(std::tuple(entry.status, entry.byte_len), std::tuple(success, sizeof(Advert)));
        const auto advert = load<Advert>(&end_.buffer.bytes[inbox]);
        expect_advert();
        return advert;
    }

    const Gid peer_ = gid("192.0.2.130");
    LiveGuest guest_;
    MadEndpoint mads_{guest_};
    Endpoint end_{guest_};
    u32 id_;
    u32 peer_id_ = 0;
    u32 peer_qpn_ = 0;
    u64 transaction_ = 0;
};

TEST(Rping, TwoDevicesHoldConnectionsAtOnce) {
    std::array<RpingEnd, 2> ends{RpingEnd{1}, RpingEnd{2}};
    for (RpingEnd& end : ends) end.connect();
    for (u32 round = 0; round < 10; ++round) ends[round % 2].ping(round);
    for (RpingEnd& end : ends) end.disconnect();
}

TEST(Rping, ADeviceServesThreePings) {
    RpingEnd end{1};
    fmt::print(stderr, "listening\n");
    end.accept();
    for (u32 round = 0; round < 3; ++round) end.pong();
    end.await_disconnection();
}

}  // namespace
}  // namespace pvroce::test
