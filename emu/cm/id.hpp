// An rdma_cm id, and the state of its exchange with the peer.
#pragma once

#include "emu/cm/channel.hpp"
#include "emu/cm/router.hpp"
#include "emu/wire/mad.hpp"

namespace pvroce::cm {

enum class CmState : u8 {
    idle,
    bound,
    listening,
    resolving,
    address_resolved,
    route_resolved,
    // From here on the peer is involved.
    req_sent,
    req_received,
    rep_sent,
    rep_received,
    established,
    dreq_sent,
    dreq_received,
    timewait,
    closed,
};

// The exponent of two life times plus the responder's delay. As in Linux, it is the larger of the two terms, and is
// rounded up only if the other is at least half as long.
constexpr u8 ack_timeout_for(u8 packet_life_time, u8 ack_delay) {
    const int round_trip = packet_life_time + 1;
    const auto [shorter, longer] = std::minmax<int>({round_trip, ack_delay});
    return static_cast<u8>(std::min(longer + (longer - shorter <= 1 ? 1 : 0), 31));
}

// Half of an ACK timeout.
constexpr u8 life_time_within(u8 ack_timeout) { return ack_timeout != 0 ? ack_timeout - 1 : 0; }

// What the two ends agree on for their QPs.
struct CmTerms {
    u32 local_qpn = 0;
    u32 remote_qpn = 0;
    u32 rq_psn = 0;
    u32 sq_psn = 0;
    u32 qkey = 0;
    u32 flow_label = 0;
    u8 responder_resources = 0;
    u8 initiator_depth = 0;
    u8 retry_count = 0;
    u8 rnr_retry = 0;
    u8 traffic_class = 0;
    // These two are exponents: 4.096 us times 2 to that power. Linux takes this life time for every RoCE path.
    u8 packet_life_time = 16;
    u8 ack_timeout = 0;
};

struct CmMembership {
    u64 uid;
    u32 events_reported = 0;
};

struct CmId {
    CmId(EventLoop& loop, Task on_timer) : timer{loop, std::move(on_timer)} {}

    [[nodiscard]] bool has_path() const { return state >= CmState::address_resolved; }
    [[nodiscard]] u64 service() const { return u64{port_space} << 16 | (is_passive ? local : remote).port; }

    // Also its communication id on the wire.
    u32 handle = 0;
    // Null once the program has destroyed the id, which lives on until the peer has been told.
    CmChannel* channel = nullptr;
    // Zero until the program has accepted a passive id.
    u64 uid = 0;
    u32 events_reported = 0;
    u16 port_space = 0;
    bool is_datagram = false;
    bool is_passive = false;
    bool holds_port = false;
    bool reuses_address = false;
    bool ipv6_only = false;
    // RDMA_OPTION_ID_ACK_TIMEOUT. It overrides the terms for this id's QP, and a listener does not pass it on.
    std::optional<u8> own_ack_timeout;
    CmState state = CmState::idle;
    SocketAddress local;
    SocketAddress remote;
    // A listener's limit on requests that have not been fetched, and their count.
    u32 backlog = 0;
    u32 waiting = 0;
    std::map<u32, CmMembership> memberships;

    Time resolve_by;
    Path path;
    CmTerms terms;
    u32 remote_id = 0;
    u64 transaction = 0;
    // What to send again if it, or the answer to it, is lost.
    wire::Mad last_sent;
    u32 resends = 0;
    EventLoop::Timer timer;
};

}  // namespace pvroce::cm
