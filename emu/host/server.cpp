#include "emu/host/server.hpp"

#include <sys/socket.h>

#include <list>

#include "emu/base/unix_socket.hpp"
#include "emu/host/connection.hpp"
#include "emu/host/mad_port.hpp"
#include "emu/host/sysfs.hpp"

namespace pvroce::host {
namespace {

// Contexts, rdma_cm channels and `pvroce run` commands together.
constexpr std::size_t most_connections = 4096;

// Holds the status page's mutex for as long as the daemon serves.
class Heartbeat {
public:
    Result<> start() {
        PVROCE_LET(file, make_sealed_memfd("pvroce-status", sizeof(abi::host::StatusPage)));
        PVROCE_LET(page, Mapping::shared(file.get(), 0, sizeof(abi::host::StatusPage)));
        if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE) != 0) return system_failure("sealing the status page");
        file_ = std::move(file);
        page_ = std::move(page);
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&mutex(), &attributes);
        lock_ = {&mutex(), pthread_mutex_unlock};
        pthread_mutex_lock(&mutex());
        return {};
    }

    void stop() { lock_.reset(); }
    [[nodiscard]] const Fd& file() const { return file_; }

private:
    [[nodiscard]] pthread_mutex_t& mutex() const {
        return reinterpret_cast<abi::host::StatusPage*>(page_.data())->alive;
    }

    Fd file_;
    Mapping page_;
    std::unique_ptr<pthread_mutex_t, int (*)(pthread_mutex_t*)> lock_{nullptr, nullptr};
};

class OpenServer final : public Server {
public:
    OpenServer(const ServerSetup& setup, std::unique_ptr<Addresses> addresses, UnixListener listener)
        : addresses_{std::move(addresses)},
          sysfs_{setup.folder, *addresses_},
          cm_{setup.loop, *addresses_, owners_,
              [this](const cm::Path& path, const wire::Mad& mad) { port_->send(path, mad); }},
          front_end_{setup.device_context,
                     setup.loop,
                     setup.workers,
                     setup.incidents,
                     *addresses_,
                     cm_,
                     heartbeat_.file(),
                     setup.find_udp,
                     [this] { refresh_counters(); },
                     std::bind_front(&OpenServer::list_device, this)},
          collect_counts_{setup.collect_counts},
          counters_timer_{setup.loop, [this] { refresh_counters(); }},
          listener_{std::move(listener)} {
        addresses_->on_announcement = setup.on_interface_change;
    }

    Result<> start(std::shared_ptr<const rm::UdpAccess> udp) {
        PVROCE_TRY(heartbeat_.start());
        PVROCE_LET(port, MadPort::open(front_end_.loop, front_end_.device_context, *addresses_, owners_, std::move(udp),
                                       [this](const cm::Path& back, const wire::Mad& mad) { cm_.receive(back, mad); }));
        port_ = std::move(port);
        addresses_->on_change = [this] {
            sysfs_.update_gids();
            for (auto& connection : connections_) connection->announce(abi::Event::gid_change);
        };
        watch_.emplace(front_end_.loop, listener_->fd(), [this] { accept(); });
        return {};
    }

    void close() override {
        watch_.reset();
        listener_.reset();
        heartbeat_.stop();
        for (auto& connection : connections_) connection->close();
    }

    void follow_port() override {
        sysfs_.update_port();
        for (auto& connection : connections_) connection->follow_port();
    }

    void reorder_gids(const std::optional<Gid>& first) override {
        if (std::ranges::none_of(connections_, &Connection::uses_device)) addresses_->reorder(first);
    }

    void catch_up() override { addresses_->catch_up(); }

    [[nodiscard]] bool is_clearing_up(u32 run) const override {
        return cm_.is_disconnecting(run) ||
               std::ranges::any_of(connections_, [run](const auto& connection) { return connection->is_leaving(run); });
    }

    [[nodiscard]] std::vector<Program> programs() const override {
        std::vector<Program> all;
        all.reserve(connections_.size());
        for (const auto& connection : connections_) all.push_back(connection->owner());
        return all;
    }

    [[nodiscard]] std::size_t connections() const override { return connections_.size(); }
    [[nodiscard]] Time last_used() const override { return last_used_; }
    [[nodiscard]] std::size_t cm_ids() const override { return cm_.id_count(); }
    [[nodiscard]] std::size_t cm_listeners() const override { return cm_.listener_count(); }

private:
    // A program that has found the counters once may come back to them by a way that the library does not see.
    void refresh_counters() {
        collect_counts_();
        sysfs_.update_counters();
        if (!connections_.empty()) counters_timer_.start(std::chrono::seconds{1});
    }

    DeviceListing list_device(const abi::Runs& runs) const {
        collect_counts_();
        const rm::Device& device = addresses_->device();
        const rm::GidEntry* const first = device.gids.at(0);
        const u32 index = first != nullptr ? first->interface : 0;
        const auto interface = addresses_->network().find(index);
        DeviceListing listing{device, device.port_is_up(runs), index, interface ? interface->name : ""};
        for (const auto& connection : connections_) listing.contexts.push_back(connection->listed());
        for (const auto& [handle, id] : cm_.ids())
            listing.cm_ids.push_back({id, id.connection->qp.local_qpn, id.channel->pid});
        return listing;
    }

    void accept() {
        Fd socket = listener_->accept();
        if (!socket) return;
        if (connections_.size() == most_connections)
            return front_end_.device_context.device.counters.count(Cause::limit_reached);
        const auto place = connections_.emplace(connections_.end());
        *place = std::make_unique<Connection>(front_end_, std::move(socket), [this, place] {
            last_used_ = Clock::now();
            connections_.erase(place);
        });
    }

    std::unique_ptr<Addresses> addresses_;
    Sysfs sysfs_;
    Heartbeat heartbeat_;
    cm::MadOwners owners_;
    std::unique_ptr<MadPort> port_;
    cm::ConnectionManager cm_;
    FrontEnd front_end_;
    Task collect_counts_;
    EventLoop::Timer counters_timer_;
    std::optional<UnixListener> listener_;
    std::optional<EventLoop::Watch> watch_;
    std::list<std::unique_ptr<Connection>> connections_;
    Time last_used_ = Clock::now();
};

}  // namespace

Result<std::unique_ptr<Server>> Server::open(const ServerSetup& setup) {
    PVROCE_LET(addresses, Addresses::follow(setup.loop, setup.device_context, setup.claims, setup.netdev));
    PVROCE_LET(listener, UnixListener::open(setup.folder.host_socket(), SOCK_SEQPACKET));
    auto server = std::make_unique<OpenServer>(setup, std::move(addresses), std::move(listener));
    PVROCE_TRY(server->start(setup.udp_for_cm));
    return server;
}

}  // namespace pvroce::host
