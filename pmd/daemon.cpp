#include "pmd/daemon.hpp"

#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "emu/abi/host.hpp"
#include "emu/base/log.hpp"
#include "emu/host/server.hpp"
#include "pmd/admin_server.hpp"
#include "pmd/arena.hpp"
#include "pmd/statistics.hpp"
#include "pmd/tap.hpp"
#include "pmd/vm.hpp"

namespace pvroce::pmd {
namespace {

using nlohmann::json;

// Long enough that the commands of a script share one daemon.
constexpr std::chrono::seconds on_demand_linger{3};

// Must come before any thread is started, so that all inherit the mask.
Result<Fd> catch_stop_signals() {
    (void)std::signal(SIGPIPE, SIG_IGN);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    return Fd::adopt(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd");
}

void allow_all_descriptors() {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

Result<> check_distinct(const std::vector<VmSpec>& vms) {
    for (auto vm = vms.begin(); vm != vms.end(); ++vm) {
        for (const VmSpec& earlier : std::span{vms.begin(), vm}) {
            if (earlier.name == vm->name)
                return fail(Cause::bad_argument, "two VMs are named {}: rename one", vm->name);
            if (earlier.mac == vm->mac) {
                return fail(Cause::bad_argument, "{} and {} have the same MAC: change one with mac=", earlier.name,
                            vm->name);
            }
        }
    }
    return {};
}

class Daemon {
public:
    Daemon(Services& services, const DaemonOptions& options)
        : services_{services},
          options_{options},
          host_{*services.plane, std::string{abi::host::device_name}, derived_mac(abi::host::device_name),
                wire::largest_path_mtu, options.tap.empty()},
          incident_watch_{*services.loop, services.plane->incident_fd(), [this] { explain_incidents(); }},
          incident_pause_{*services.loop, [this] { incident_watch_.want(true); }},
          idle_check_{*services.loop, [this] { leave_if_unused(); }} {}

    Result<> serve(const Fd& stop_signals) {
        EventLoop& loop = *services_.loop;
        PVROCE_TRY(open_devices());
        // This socket comes last, because it tells `pvroce` that the daemon is ready.
        PVROCE_LET(listener, UnixListener::open(services_.folder.admin_socket(), SOCK_STREAM));
        {
            const AdminServer admin{loop, std::move(listener), [this](const json& request) { return answer(request); }};
            const EventLoop::Watch signal_watch{loop, stop_signals.get(), [this] { stopping_ = true; }};
            if (options_.inherited_lock >= 0) leave_if_unused();
            log::info("serving {} with {} poll core(s) and {} VM(s)", services_.folder.path(), services_.plane->count(),
                      vms_.size());
            loop.run_until([this] { return stopping_; });
        }
        door_->close();
        for (const auto& vm : vms_) vm->server().close();
        loop.run_until([this] {
            return door_->connections() == 0 &&
                   std::ranges::all_of(vms_, [](const auto& vm) { return vm->server().idle(); });
        });
        log::info("stopped");
        return {};
    }

private:
    Result<> open_devices() {
        for (const VmSpec& spec : options_.vms) {
            PVROCE_LET(vm, Vm::create(services_, spec));
            vms_.push_back(std::move(vm));
        }
        if (!options_.tap.empty()) {
            PVROCE_LET(tap, Tap::create(options_.tap, *services_.loop, services_.bridge, host_.device()));
            tap_ = std::move(tap);
        }
        PVROCE_LET(door, host::Server::open({services_.folder, host_.hardware(), *services_.loop, *services_.workers,
                                             services_.incidents, services_.claims, options_.tap}));
        door_ = std::move(door);
        return {};
    }

    void leave_if_unused() {
        if (door_->connections() == 0 && Clock::now() - door_->last_used() >= on_demand_linger) stopping_ = true;
        idle_check_.start(std::chrono::milliseconds{500});
    }

    Result<json> answer(const json& request) {
        const auto command = request.at("command").get<std::string>();
        if (command != "stat") return fail(Cause::bad_command, "the daemon has no command '{}'", command);
        json devices = json::array({describe(host_.device())});
        devices.back().update({{"kind", "host"},
                               {"connections", door_->connections()},
                               {"cm_ids", door_->cm_ids()},
                               {"cm_listeners", door_->cm_listeners()}});
        for (const auto& vm : vms_) {
            devices.push_back(describe(vm->device()));
            devices.back().update({{"kind", "vm"}, {"connected", vm->server().connected()}});
        }
        return json{{"pid", getpid()}, {"poll_cores", services_.plane->count()}, {"devices", devices}};
    }

    // The pause keeps a storm of faults from occupying the control thread.
    void explain_incidents() {
        for (const rm::Incident& incident : services_.plane->take_incidents()) services_.incidents.route(incident);
        incident_watch_.want(false);
        incident_pause_.start(std::chrono::milliseconds{10});
    }

    Services& services_;
    const DaemonOptions& options_;
    SoftDevice host_;
    std::unique_ptr<Tap> tap_;
    std::unique_ptr<host::Server> door_;
    std::vector<std::unique_ptr<Vm>> vms_;
    EventLoop::Watch incident_watch_;
    EventLoop::Timer incident_pause_;
    EventLoop::Timer idle_check_;
    bool stopping_ = false;
};

}  // namespace

Result<> run_daemon(const DaemonOptions& options) {
    PVROCE_TRY(check_distinct(options.vms));
    PVROCE_LET(folder, RuntimeDir::open());
    PVROCE_LET(lock, options.inherited_lock >= 0 ? Result<Fd>{Fd{options.inherited_lock}} : folder.lock());
    PVROCE_LET(stop_signals, catch_stop_signals());
    allow_all_descriptors();
    PVROCE_LET(cores, start_eal(options.eal));
    PVROCE_LET(loop, EventLoop::create());
    PVROCE_LET(plane, DataPlane::start(cores, options.idle));
    auto workers = make_arena(*loop);
    Services services{folder, std::move(loop), std::move(plane), std::move(workers), {}, {}, {}};
    return Daemon{services, options}.serve(stop_signals);
}

}  // namespace pvroce::pmd
