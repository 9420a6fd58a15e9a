// The host door: the socket that the preloaded library connects to, and all that stands behind it.
#pragma once

#include "emu/base/event_loop.hpp"
#include "emu/base/runtime_dir.hpp"
#include "emu/rm/client.hpp"
#include "emu/rm/gid_claims.hpp"
#include "emu/rm/incident_router.hpp"

namespace pvroce::host {

struct ServerSetup {
    const RuntimeDir& folder;
    rm::Hardware hardware;
    EventLoop& loop;
    Workers& workers;
    rm::IncidentRouter& incidents;
    rm::GidClaims& claims;
    // The companion interface, if there is one.
    std::string interface;
};

// It lives and dies on the control thread.
class Server {
public:
    static Result<std::unique_ptr<Server>> open(const ServerSetup& setup);
    virtual ~Server() = default;

    // Takes no more clients, and drops those that it has. It may be destroyed once it has no connections.
    virtual void close() = 0;
    [[nodiscard]] virtual std::size_t connections() const = 0;
    // When the last connection went, or the server opened.
    [[nodiscard]] virtual Time last_used() const = 0;
    [[nodiscard]] virtual std::size_t cm_ids() const = 0;
    [[nodiscard]] virtual std::size_t cm_listeners() const = 0;
};

}  // namespace pvroce::host
