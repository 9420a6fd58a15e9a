// Two connection managers on a link that loses chosen MADs.
#include "emu/cm/connection_manager.hpp"

#include "emu/abi/host/protocol.hpp"
#include "emu/host/routes.hpp"
#include "tests/support/rig.hpp"
#include "tests/unit/base/system_calls.hpp"

namespace pvroce::test {

using cm::CmEventType;
using wire::CmMessage;
using CmEvents = std::vector<CmEventType>;

class LossyCm : public testing::TestWithParam<CmMessage>, public Rig {
public:
    // A program that accepts every request, and answers a disconnection with its own.
    class Side {
    public:
        explicit Side(LossyCm& test)
            : test_{test},
              cm{*test.loop,
                 *test.routes,
                 test.owners,
                 [this](const cm::Path& path, const wire::Mad& mad) { send(path, mad); },
                 {2ms, 4ms, 200ms}},
              channel_{cm.open_channel(0, {}, pipe_).value()},
              watch_{*test.loop, pipe_.get(), [this] { on_event(); }} {}

        template <class Command>
        Data run(u32 code, const Command& command) {
            return cm.execute(*channel_, code, bytes_of(command)).value();
        }

        void create(u16 port_space) {
            id = load<u32>(run(RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{1, 0, port_space}).data());
        }
        void disconnect() { run(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{id}); }
        u32 ack_timeout() {
            const rdma_ucm_init_qp_attr question{0, id, raw(abi::QpState::rts)};
            return load<ib_uverbs_qp_attr>(run(RDMA_USER_CM_CMD_INIT_QP_ATTR, question).data()).timeout;
        }
        [[nodiscard]] bool saw(CmEventType type) const { return std::ranges::count(events, type) != 0; }

        // Runs the command while a thread has read an event's number, and gives the errnos before and after its fetch.
        std::pair<int, int> destroy_around_a_fetch(u32 code, u32 handle, const std::function<void()>& add_an_event) {
            const auto destroy = [&] {
                const rdma_ucm_destroy_id command{0, handle, abi::host::CmCommand::spares_a_fetch};
                const auto reply = cm.execute(*channel_, code, bytes_of(command));
                return reply ? 0 : reply.error().code;
            };
            u64 number = 0;
            EXPECT_EQ(read(pipe_.get(), &number, sizeof number), 8);
            const int before = destroy();
            EXPECT_TRUE(cm.fetch_event(*channel_, number));
            // An event that nobody has begun to fetch does not stand in the way.
            add_an_event();
            return {before, destroy()};
        }

    private:
        void send(const cm::Path& path, wire::Mad mad) {
            test_.edit(mad);
            test_.paths.push_back(path);
            test_.sent.push_back(mad.message());
            if (test_.loses(mad.message())) return;
            test_.loop->post(
                [this, path, mad] { (this == &test_.active ? test_.passive : test_.active).cm.receive(path, mad); });
        }

        void on_event() {
            u64 number = 0;
            ASSERT_EQ(read(pipe_.get(), &number, sizeof number), 8);
            const rdma_ucm_event_resp event = cm.fetch_event(*channel_, number).value();
            id = event.id;
            events.push_back(CmEventType{event.event});
            const rdma_ucm_conn_param parameters{.qp_num = this == &test_.active ? 20U : 30U, .valid = 1};
            switch (events.back()) {
            case CmEventType::address_resolved: run(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{id}); break;
            case CmEventType::route_resolved:
                events.clear();
                run(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{parameters, id});
                break;
            case CmEventType::connect_request:
                if (test_.rejects) run(RDMA_USER_CM_CMD_REJECT, rdma_ucm_reject{id});
                if (test_.accepts && !test_.rejects) run(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{2, parameters, id});
                break;
            case CmEventType::connect_response: run(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{.id = id}); break;
            case CmEventType::disconnected: disconnect(); break;
            default: break;
            }
        }

        LossyCm& test_;
        Fd pipe_;

    public:
        cm::ConnectionManager cm;
        u32 id = 0;
        CmEvents events;

    private:
        cm::CmChannel* channel_;
        EventLoop::Watch watch_;
    };

    void start(u16 port_space = RDMA_PS_TCP) {
        const sockaddr_in6 address = SocketAddress{gid("127.0.0.1"), 7471}.to_sockaddr();
        passive.create(port_space);
        passive.run(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, address, passive.id});
        passive.run(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{passive.id, 4});
        active.create(port_space);
        active.run(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{{}, address, active.id});
    }

    void run_until(const std::function<bool()>& done) const {
        EventLoop::Timer limit{*loop, [] { throw std::runtime_error{"the exchange stalled"}; }};
        limit.start(20s);
        loop->run_until(done);
    }

    void lose_first(CmMessage type) {
        loses = [this, type](CmMessage message) { return message == type && times_sent(type) == 1; };
    }

    [[nodiscard]] std::ptrdiff_t times_sent(CmMessage type) const { return std::ranges::count(sent, type); }

    std::unique_ptr<EventLoop> loop = EventLoop::create().value();
    cm::MadOwners owners;
    std::unique_ptr<host::Routes> routes =
        host::Routes::follow(*loop, claims, {{{a.device, a.adapter, *this}, {"lo"}}}).value();
    std::function<bool(CmMessage)> loses = [](CmMessage) { return false; };
    std::function<void(wire::Mad&)> edit = [](wire::Mad&) {};
    std::vector<CmMessage> sent;
    std::vector<cm::Path> paths;
    bool accepts = true;
    bool rejects = false;
    Side active{*this};
    Side passive{*this};
};

INSTANTIATE_TEST_SUITE_P(, LossyCm,
                         testing::Values(CmMessage::req, CmMessage::rep, CmMessage::rtu, CmMessage::dreq,
                                         CmMessage::drep));

TEST_P(LossyCm, OneLostMessageMakesNoSecondConnectionAndNoMissingEvent) {
    using enum CmEventType;
    lose_first(GetParam());
    start();
    run_until([this] { return passive.saw(established); });
    active.disconnect();
    run_until([this] { return active.saw(timewait_exit) && passive.saw(timewait_exit); });
    EXPECT_GE(times_sent(GetParam()), 2);
    EXPECT_EQ(active.events, (CmEvents{connect_response, disconnected, timewait_exit}));
    EXPECT_EQ(passive.events, (CmEvents{connect_request, established, disconnected, timewait_exit}));
}

struct LossySidr : LossyCm {};
INSTANTIATE_TEST_SUITE_P(, LossySidr, testing::Values(CmMessage::sidr_req, CmMessage::sidr_rep));

TEST_P(LossySidr, StillResolvesOnce) {
    lose_first(GetParam());
    start(RDMA_PS_UDP);
    run_until([this] { return active.saw(CmEventType::established); });
    EXPECT_GE(times_sent(GetParam()), 2);
    EXPECT_EQ(passive.events, CmEvents{CmEventType::connect_request});
}

struct CmFailure : LossyCm {};

TEST_F(CmFailure, DestroyingAnIdSparesAnEventThatIsBeingFetched) {
    start();
    const auto resolve = [this] { active.run(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{active.id}); };
    EXPECT_EQ(active.destroy_around_a_fetch(RDMA_USER_CM_CMD_DESTROY_ID, active.id, resolve), std::pair(EBUSY, 0));
}

TEST_F(CmFailure, LeavingAGroupSparesAnEventThatIsBeingFetched) {
    active.create(RDMA_PS_UDP);
    active.run(RDMA_USER_CM_CMD_BIND_IP,
               rdma_ucm_bind_ip{0, SocketAddress{gid("127.0.0.1"), 0}.to_sockaddr(), active.id});
    const auto join = [this] {
        const rdma_ucm_join_ip_mcast command{0, 1, SocketAddress{gid("239.1.2.3"), 0}.to_sockaddr(), active.id};
        return load<u32>(active.run(RDMA_USER_CM_CMD_JOIN_IP_MCAST, command).data());
    };
    EXPECT_EQ(active.destroy_around_a_fetch(RDMA_USER_CM_CMD_LEAVE_MCAST, join(), join), std::pair(EBUSY, 0));
}

TEST_F(CmFailure, ALostRejectionIsSentAgain) {
    rejects = true;
    lose_first(CmMessage::rej);
    start();
    run_until([this] { return active.saw(CmEventType::rejected); });
    EXPECT_EQ(passive.events, CmEvents{CmEventType::connect_request});
}

TEST_F(CmFailure, ASilentPeerIsUnreachableAfterFifteenRetries) {
    loses = [](CmMessage) { return true; };
    start();
    run_until([this] { return active.saw(CmEventType::unreachable); });
    EXPECT_EQ(times_sent(CmMessage::req), 16);
}

TEST_F(CmFailure, ASlowProgramKeepsItsPeerWaitingWithMras) {
    accepts = false;
    lose_first(CmMessage::mra);
    start();
    run_until([this] { return times_sent(CmMessage::req) > 30 || active.saw(CmEventType::unreachable); });
    EXPECT_EQ(active.events, CmEvents{});
    EXPECT_EQ(passive.events, CmEvents{CmEventType::connect_request});
}

struct CmTimeouts : LossyCm {};

TEST_F(CmTimeouts, FollowThoseOfAPeerWithAnotherAckDelay) {
    u32 offered = 0;
    edit = [&offered](wire::Mad& mad) {
        if (mad.message() == CmMessage::rep) mad.set(wire::cm::rep::target_ack_delay, 16);
        if (mad.message() != CmMessage::req) return;
        offered = mad.get(wire::cm::req::ack_timeout);
        mad.set(wire::cm::req::ack_timeout, 19);
    };
    start();
    run_until([this] { return passive.saw(CmEventType::established); });
    // As in the captures of Soft-RoCE, whose delay is ours.
    EXPECT_EQ(offered, 17);
    EXPECT_EQ(active.ack_timeout(), 18);
    EXPECT_EQ(passive.ack_timeout(), 19);
}

struct CmClasses : LossyCm {};

TEST_F(CmClasses, EveryMadOfAConnectionHasThoseOfItsRequest) {
    a.device.classes = {.traffic_class = 106, .priority = 3};
    // As a peer would ask whose own choice differs.
    edit = [](wire::Mad& mad) {
        if (mad.message() != CmMessage::req) return;
        EXPECT_EQ(mad.get(wire::cm::req::traffic_class), 106U);
        EXPECT_EQ(mad.get(wire::cm::req::service_level), 3U);
        mad.set(wire::cm::req::traffic_class, 160).set(wire::cm::req::service_level, 5);
    };
    start();
    run_until([this] { return passive.saw(CmEventType::established); });
    active.disconnect();
    run_until([this] { return active.saw(CmEventType::disconnected); });
    for (std::size_t index = 0; index < sent.size(); ++index) {
        const bool is_active =
            sent[index] == CmMessage::req || sent[index] == CmMessage::rtu || sent[index] == CmMessage::dreq;
        // A second DREP answers a repeated DREQ by the way that it came.
        if (sent[index] == CmMessage::drep && &sent[index] != &*std::ranges::find(sent, CmMessage::drep)) continue;
        EXPECT_EQ(paths[index].traffic_class, is_active ? 106 : 160) << index;
        EXPECT_EQ(paths[index].service_level, is_active ? 3 : 5) << index;
    }
}

// Nothing reads the events of its listener, whose backlog is 1.
struct CmBacklog : LossyCm {
    void fill(u16 port_space) {
        const sockaddr_in6 address = SocketAddress{gid("127.0.0.1"), 7471}.to_sockaddr();
        const auto run = [this](u32 code, const auto& command) {
            return passive.cm.execute(*channel, code, bytes_of(command)).value();
        };
        const auto listener = load<u32>(run(RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{1, 0, port_space}).data());
        run(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, address, listener});
        run(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{listener, 1});
        for (int count = 0; count < 2; ++count) {
            active.create(port_space);
            active.run(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{{}, address, active.id});
        }
    }

    Fd pipe;
    cm::CmChannel* channel = passive.cm.open_channel(0, {}, pipe).value();
};

TEST_F(CmBacklog, AReqBeyondItIsTakenWhenItIsRepeatedAndThereIsRoom) {
    fill(RDMA_PS_TCP);
    run_until([this] { return times_sent(CmMessage::mra) >= 2; });
    EXPECT_EQ(channel->pending(), 1U);
    ASSERT_TRUE(passive.cm.fetch_event(*channel, 1));
    run_until([this] { return channel->pending() == 1; });
    EXPECT_EQ(times_sent(CmMessage::rej), 0);
}

TEST_F(CmBacklog, ASidrRequestBeyondItIsRejected) {
    std::optional<u32> status;
    edit = [&status](wire::Mad& mad) {
        if (mad.message() == CmMessage::sidr_rep) status = mad.get(wire::cm::sidr_rep::status);
    };
    fill(RDMA_PS_UDP);
    run_until([this] { return active.saw(CmEventType::unreachable); });
    EXPECT_EQ(status, raw(wire::cm::SidrStatus::rejected));
}

struct CmIds : LossyCm {};

TEST_F(CmIds, DestroyingOneWithAnUnreadEventCostsAFewSystemCalls) {
    const sockaddr_in6 address = SocketAddress{gid("127.0.0.1"), 7471}.to_sockaddr();
    std::vector<u32> ids(500);
    for (u32& id : ids) {
        active.create(RDMA_PS_TCP);
        id = active.id;
        active.run(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{{}, address, id});
    }
    const u64 before = reads_and_writes();
    for (const u32 id : ids) active.run(RDMA_USER_CM_CMD_DESTROY_ID, rdma_ucm_destroy_id{0, id});
    EXPECT_LE(reads_and_writes() - before, 5 * ids.size());
}

}  // namespace pvroce::test
