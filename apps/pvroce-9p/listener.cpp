#include "apps/pvroce-9p/listener.hpp"

#include <netdb.h>
#include <poll.h>

#include <map>

#include "apps/pvroce-9p/mount.hpp"
#include "emu/base/fail.hpp"
#include "emu/base/stop_signals.hpp"
#include "emu/base/text.hpp"

namespace pvroce::ninep {
namespace {

constexpr std::size_t most_mounts = 64;

using Mounts = std::map<rdma_cm_id*, Mount>;

void say(const std::string& line) { fmt::print(stderr, "pvroce-9p: {}\n", printable(line)); }

Result<> listen_on(rdma_cm_id* id, const std::string& address, u16 port) {
    const addrinfo hints{.ai_flags = AI_NUMERICHOST};
    addrinfo* found = nullptr;
    if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0)
        return fail(Cause::bad_usage, "--listen {} is wrong: give an IPv4 or IPv6 address", address);
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner{found, freeaddrinfo};
    if (rdma_bind_addr(id, found->ai_addr) != 0 || rdma_listen(id, most_mounts) != 0)
        return system_failure(
            fmt::format("cannot listen on port {} of {}, which has to be an RDMA device's address", port, address));
    return {};
}

void handle(const rdma_cm_event& event, Mounts& mounts, const Export& exported) {
    if (event.event == RDMA_CM_EVENT_ESTABLISHED) return;
    if (event.event != RDMA_CM_EVENT_CONNECT_REQUEST) {
        if (mounts.erase(event.id) != 0) say(fmt::format("a mount ended; {} left", mounts.size()));
        return;
    }
    Mount& mount = mounts.try_emplace(event.id, event.id, exported).first->second;
    const Result<> accepted =
        mounts.size() > most_mounts ? fail(Cause::limit_reached, "{} are open already", most_mounts) : mount.accept();
    if (!accepted) mounts.erase(event.id);
    say(accepted ? fmt::format("a mount began; {} open", mounts.size())
                 : "a mount was refused: " + accepted.error().message);
}

}  // namespace

Result<> serve(const Export& exported, const std::string& address, u16 port) {
    PVROCE_LET(stop, catch_stop_signals());
    // Better to fail now than at the first mount.
    PVROCE_TRY(Jail::start(exported));
    const std::unique_ptr<rdma_event_channel, void (*)(rdma_event_channel*)> channel{rdma_create_event_channel(),
                                                                                     rdma_destroy_event_channel};
    rdma_cm_id* id = nullptr;
    if (!channel || rdma_create_id(channel.get(), &id, nullptr, RDMA_PS_TCP) != 0)
        return fail(Cause::system_error, "there is no RDMA device: start this under `pvroce run`");
    const std::unique_ptr<rdma_cm_id, int (*)(rdma_cm_id*)> listener{id, rdma_destroy_id};
    PVROCE_TRY(listen_on(id, address, port));
    say(fmt::format("serving {} on port {} of {}", exported.folder, port, address));

    Mounts mounts;
    for (std::array waiting{pollfd{stop.get(), POLLIN, 0}, pollfd{channel->fd, POLLIN, 0}};;) {
        TEMP_FAILURE_RETRY(poll(waiting.data(), waiting.size(), -1));
        if (waiting[0].revents != 0) return {};
        rdma_cm_event* event = nullptr;
        if (rdma_get_cm_event(channel.get(), &event) != 0) return system_failure("the RDMA device has gone");
        // An id cannot be destroyed while its event is held.
        const rdma_cm_event copy = *event;
        rdma_ack_cm_event(event);
        if (copy.event == RDMA_CM_EVENT_DEVICE_REMOVAL) return fail(Cause::system_error, "the RDMA device has gone");
        handle(copy, mounts, exported);
    }
}

}  // namespace pvroce::ninep
