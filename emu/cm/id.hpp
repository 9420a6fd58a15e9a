// An rdma_cm id, which is a program's handle on an address and a connection.
#pragma once

#include <map>

#include "emu/cm/connection.hpp"
#include "emu/cm/port_space.hpp"

namespace pvroce::cm {

class CmChannel;

enum class IdState : u8 {
    idle,
    bound,
    listening,
    resolving,
    address_resolved,
    route_resolved,
    // A request has been sent or received. The id stays in this state, and its connection's state tells the rest.
    has_peer,
};

// One multicast group that an id has joined.
struct CmMembership {
    u32 events_reported = 0;
};

struct CmId {
    // It is also the connection's local communication id.
    u32 handle = 0;
    CmChannel* channel = nullptr;
    CmConnection* connection = nullptr;
    // librdmacm's own name for the id, which each event carries. A passive id has none until it is accepted.
    u64 uid = 0;
    // librdmacm does not free an id until the program has acknowledged this many events.
    u32 events_reported = 0;
    IdState state = IdState::idle;
    Binding local;
    SocketAddress remote;
    Time resolve_deadline;
    // RDMA_OPTION_ID_ACK_TIMEOUT. It overrides what the two ends agree on, and a listener does not pass it on.
    std::optional<u8> own_ack_timeout;
    // A listener's limit on connection requests that the program has not fetched, and their count.
    u32 backlog = 0;
    u32 unfetched_requests = 0;
    // By the membership's handle.
    std::map<u32, CmMembership> memberships;
};

}  // namespace pvroce::cm
