// The host front end: the socket that the preloaded library connects to, and all that stands behind it.
#pragma once

#include "emu/base/event_loop.hpp"
#include "emu/base/runtime_dir.hpp"
#include "emu/diag/incident_router.hpp"
#include "emu/host/paired_netdev.hpp"
#include "emu/rm/context.hpp"
#include "emu/rm/gid_claims.hpp"

namespace pvroce::host {

// Gives null for a process that may not use the UDP port.
using UdpLookup = std::function<std::shared_ptr<rm::UdpAccess>(const abi::Runs&)>;

struct ServerSetup {
    const RuntimeDir& folder;
    rm::DeviceContext device_context;
    EventLoop& loop;
    Workers& workers;
    diag::IncidentRouter& incidents;
    rm::GidClaims& claims;
    PairedNetdev netdev;
    // Called when the kernel announces a change to an interface.
    Task on_interface_change;
    UdpLookup find_udp;
    std::shared_ptr<const rm::UdpAccess> udp_for_cm;
    // Adds to the device's counters what programs have moved on the library path.
    Task collect_counts = [] {};
};

struct Program {
    u64 client;
    pid_t pid;
    std::string name;
};

// It lives and dies on the control thread.
class Server {
public:
    static Result<std::unique_ptr<Server>> open(const ServerSetup& setup);
    virtual ~Server() = default;

    // Takes no more clients, and drops those that it has. It may be destroyed once it has no connections.
    virtual void close() = 0;
    // Tells each client if its port has gone down or come up.
    virtual void follow_port() = 0;
    // Does what Addresses::reorder() says, unless a program has the device open.
    virtual void reorder_gids(const std::optional<Gid>& first) = 0;
    // Takes in the changes to interfaces that the kernel has announced.
    virtual void catch_up() = 0;
    // Whether a process of the run has gone, and its peers are still being told.
    [[nodiscard]] virtual bool is_clearing_up(u32 run) const = 0;
    // One for each connection.
    [[nodiscard]] virtual std::vector<Program> programs() const = 0;
    [[nodiscard]] virtual std::size_t connections() const = 0;
    // When the last connection went, or the server opened.
    [[nodiscard]] virtual Time last_used() const = 0;
    [[nodiscard]] virtual std::size_t cm_ids() const = 0;
    [[nodiscard]] virtual std::size_t cm_listeners() const = 0;
};

}  // namespace pvroce::host
