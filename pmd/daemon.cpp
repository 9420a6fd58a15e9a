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
#include "pmd/instrument_desk.hpp"
#include "pmd/interface.hpp"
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

// Under --netdev alone, the host device is that interface's, as Soft-RoCE's would be.
Mac host_mac(const DaemonOptions& options, const Uplink* uplink) {
    if (options.tap.empty() && !options.netdev.empty()) return *uplink->mac;
    if (uplink == nullptr) return derived_mac(abi::host::device_name);
    // Several daemons of one machine may share a wire.
    struct stat network{};
    stat("/proc/self/ns/net", &network);
    return derived_mac(fmt::format("{}/{}/{}", abi::host::device_name, options.tap, network.st_ino));
}

// What a `pvroce run` or `pvroce capture` holds.
struct Lease {
    u32 run = 0;
    std::shared_ptr<InstrumentDesk::Fault> fault;
    std::shared_ptr<InstrumentDesk::Recording> recording;
};

class Daemon {
public:
    Daemon(Services& services, const DaemonOptions& options)
        : services_{services},
          options_{options},
          host_{*services.plane, std::string{abi::host::device_name}, host_mac(options, services.plane->uplink()),
                wire::largest_path_mtu, options.tap.empty() && options.netdev.empty()},
          monitor_{*services.loop, services.bridge, services.plane->uplink(), [this] { follow_link(); }},
          desk_{*services.loop, *services.plane, [this] { follow_link(); }},
          incident_watch_{*services.loop, services.plane->incident_fd(), [this] { explain_incidents(); }},
          incident_pause_{*services.loop, [this] { incident_watch_.want(true); }},
          idle_check_{*services.loop, [this] { leave_if_unused(); }} {
        services.bridge.observe = [this](ConstBytes frame) { desk_.record(frame); };
    }

    Result<> serve(const Fd& stop_signals) {
        EventLoop& loop = *services_.loop;
        PVROCE_TRY(open_devices());
        // This socket comes last, because it tells `pvroce` that the daemon is ready.
        PVROCE_LET(listener, UnixListener::open(services_.folder.admin_socket(), SOCK_STREAM));
        {
            const AdminServer admin{
                loop, std::move(listener),
                [this](const json& request, AdminServer::Caller& caller) { return answer(request, caller); }};
            const EventLoop::Watch signal_watch{loop, stop_signals.get(), [this] { stopping_ = true; }};
            if (options_.inherited_lock >= 0) leave_if_unused();
            log::info("serving {} with {} poll core(s) and {} VM(s)", services_.folder.path(), services_.plane->count(),
                      vms_.size());
            loop.run_until([this] { return stopping_; });
        }
        fault_.reset();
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
        Uplink* const uplink = services_.plane->uplink();
        if (uplink != nullptr && !options_.tap.empty()) uplink->tap_mac = host_.device().mac;
        monitor_.check();
        if (uplink != nullptr && (!options_.vms.empty() || !options_.tap.empty())) PVROCE_TRY(uplink->listen_to_all());
        for (const VmSpec& spec : options_.vms) {
            if (spec.mac == host_.device().mac)
                return fail(Cause::bad_argument, "{} has the host device's MAC: change it with mac=", spec.name);
            PVROCE_LET(vm, Vm::create(services_, spec));
            vms_.push_back(std::move(vm));
        }
        if (!options_.tap.empty()) {
            PVROCE_LET(tap, Tap::create({options_.tap, options_.tap_vlan, uplink != nullptr ? uplink->mtu.load() : 0},
                                        *services_.loop, services_.bridge, host_.device()));
            tap_ = std::move(tap);
        }
        const host::Companion companion{tap_ ? options_.tap : options_.netdev, options_.tap_vlan, uplink != nullptr};
        PVROCE_LET(
            door, host::Server::open({services_.folder, host_.hardware(), *services_.loop, *services_.workers,
                                      services_.incidents, services_.claims, companion, [this] { monitor_.check(); }}));
        door_ = std::move(door);
        monitor_.check();
        return {};
    }

    void follow_link() {
        if (!door_) return;
        const auto tap = tap_ && services_.plane->uplink() != nullptr ? Interface::find(options_.tap) : std::nullopt;
        monitor_.apply(host_.device(), tap ? wire::path_mtu_for_link(tap->mtu) : wire::largest_path_mtu);
        door_->follow_port();
        for (const auto& vm : vms_) vm->follow_link(monitor_);
    }

    void leave_if_unused() {
        if (door_->connections() == 0 && Clock::now() - door_->last_used() >= on_demand_linger) stopping_ = true;
        idle_check_.start(std::chrono::milliseconds{500});
    }

    Result<json> answer(const json& request, AdminServer::Caller& caller) {
        const auto command = request.at("command").get<std::string>();
        if (command == "stat") return statistics();
        if (command == "fault") return set_fault(request.at("spec").get<std::string>());
        if (command == "begin") return begin_lease(request, caller);
        if (command != "end") return fail(Cause::bad_command, "the daemon has no command '{}'", command);
        // What a run's processes have left behind still makes traffic, which its capture should have.
        const u32 run = caller.lease ? std::static_pointer_cast<Lease>(caller.lease)->run : 0;
        const bool waits = run != 0 && request.value("patient", false) && door_->is_clearing_up(run);
        if (!waits) caller.lease.reset();
        return json{{"ended", !waits}};
    }

    [[nodiscard]] Result<FaultSpec> parse_fault(const std::string& text, bool for_run) {
        PVROCE_LET(spec, FaultSpec::parse(text));
        std::string names = host_.device().name;
        bool is_known = spec.device.empty() || spec.device == names;
        for (const auto& vm : std::span{vms_}.first(for_run ? 0 : vms_.size())) {
            names += ", " + vm->device().name;
            is_known = is_known || spec.device == vm->device().name;
        }
        if (!is_known)
            return fail(Cause::bad_argument, "'device={}' is wrong: give device one of {}", spec.device, names);
        return std::move(spec);
    }

    Result<json> set_fault(const std::string& text) {
        if (text == "off") {
            fault_.reset();
        } else {
            PVROCE_LET(spec, parse_fault(text, false));
            fault_.reset();
            fault_ = desk_.start_fault(std::move(spec), 0);
        }
        return json::object();
    }

    Result<json> begin_lease(const json& request, AdminServer::Caller& caller) {
        const auto lease = std::make_shared<Lease>();
        if (request.value("run", false)) lease->run = desk_.new_run();
        if (request.contains("fault")) {
            PVROCE_LET(spec, parse_fault(request["fault"].get<std::string>(), true));
            lease->fault = desk_.start_fault(std::move(spec), lease->run);
        }
        if (request.value("capture", false)) {
            PVROCE_LET(recording, desk_.start_capture(lease->run, caller.attachment));
            lease->recording = std::move(recording);
        }
        caller.lease = lease;
        return json{{"run", lease->run}, {"lanes", desk_.capture_lanes()}};
    }

    json statistics() {
        json devices = json::array({describe(host_.device())});
        devices.back().update({{"kind", "host"},
                               {"connections", door_->connections()},
                               {"cm_ids", door_->cm_ids()},
                               {"cm_listeners", door_->cm_listeners()}});
        for (const auto& vm : vms_) {
            devices.push_back(describe(vm->device()));
            devices.back().update({{"kind", "vm"}, {"connected", vm->server().connected()}});
        }
        Uplink* const uplink = services_.plane->uplink();
        return {{"pid", getpid()},
                {"poll_cores", services_.plane->count()},
                {"devices", devices},
                {"uplink", uplink != nullptr ? describe(*uplink) : json{}},
                {"faults", desk_.describe_faults()}};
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
    LinkMonitor monitor_;
    InstrumentDesk desk_;
    std::shared_ptr<InstrumentDesk::Fault> fault_;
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
    PVROCE_LET(plane, DataPlane::start(cores, options.idle, options.netdev));
    auto workers = make_arena(*loop);
    Services services{folder, std::move(loop), std::move(plane), std::move(workers), {}, {}, {}};
    return Daemon{services, options}.serve(stop_signals);
}

}  // namespace pvroce::pmd
