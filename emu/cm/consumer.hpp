// What the IB CM protocol needs of the layer above it, which the specification calls the consumer.
#pragma once

#include "emu/abi/host/runs.hpp"
#include "emu/cm/connection.hpp"

namespace pvroce::cm {

// The values of librdmacm's rdma_cm_event_type.
enum class CmEventType : u32 {
    address_resolved,
    address_error,
    route_resolved,
    route_error,
    connect_request,
    connect_response,
    connect_error,
    unreachable,
    rejected,
    established,
    disconnected,
    multicast_join = 12,
    timewait_exit = 15,
    // These two are written by the program, and by librdmacm for itself.
    user = 18,
    internal,
};

class Consumer {
public:
    struct Listener {
        u32 handle;
        // Whether it can take another request now.
        bool has_room;
        abi::Runs runs;
    };

    virtual ~Consumer() = default;

    [[nodiscard]] virtual std::optional<Listener> find_listener(u64 service, const Path& back,
                                                                bool is_datagram) const = 0;
    // The consumer now holds the new connection, and must release it in the end.
    virtual void on_request(const Listener& listener, CmConnection& connection, const wire::IpHeader& addresses,
                            const Offer& offer) = 0;
    // These two are never called for a connection that has been released.
    virtual void on_event(const CmConnection& connection, CmEventType type, int status, const Offer& offer) = 0;
    virtual void on_sidr_rep(const CmConnection& connection, int status, const Offer& offer) = 0;
};

}  // namespace pvroce::cm
