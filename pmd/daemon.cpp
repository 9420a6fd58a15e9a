#include "pmd/daemon.hpp"

#include <sys/file.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "emu/base/log.hpp"
#include "pmd/admin_server.hpp"
#include "pmd/arena.hpp"
#include "pmd/statistics.hpp"
#include "pmd/vm.hpp"

namespace pvroce::pmd {
namespace {

using nlohmann::json;

// The lock, unlike a socket, cannot outlive its daemon.
Result<Fd> lock_folder(const RuntimeDir& folder) {
    const std::string path = folder.lock_file();
    PVROCE_LET(lock, Fd::adopt(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR), "cannot open " + path));
    if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
        return fail(Cause::object_in_use, "another pvroced serves {}: stop it, or set PVROCE_RUNTIME_DIR to another folder",
                    folder.path());
    }
    return std::move(lock);
}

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
            if (earlier.name == vm->name) return fail(Cause::bad_argument, "two VMs are named {}: rename one", vm->name);
            if (earlier.mac == vm->mac) {
                return fail(Cause::bad_argument, "{} and {} have the same MAC: change one with mac=", earlier.name, vm->name);
            }
        }
    }
    return {};
}

class Daemon {
public:
    explicit Daemon(Services& services)
        : services_{services},
          host_{*services.plane, std::string{host_device_name}, derived_mac(host_device_name), wire::largest_path_mtu, true},
          incident_watch_{*services.loop, services.plane->incident_fd(), [this] { explain_incidents(); }},
          incident_pause_{*services.loop, [this] { incident_watch_.want(true); }} {}

    Result<> serve(const DaemonOptions& options, const Fd& stop_signals) {
        EventLoop& loop = *services_.loop;
        for (const VmSpec& spec : options.vms) {
            PVROCE_LET(vm, Vm::create(services_, spec));
            vms_.push_back(std::move(vm));
        }
        // This socket comes last, because it tells `pvroce` that the daemon is ready.
        PVROCE_LET(listener, UnixListener::open(services_.folder.admin_socket(), SOCK_STREAM));
        {
            bool stopping = false;
            const AdminServer admin{loop, std::move(listener), [this](const json& request) { return answer(request); }};
            const EventLoop::Watch signal_watch{loop, stop_signals.get(), [&stopping] { stopping = true; }};
            log::info("serving {} with {} poll core(s) and {} VM(s)", services_.folder.path(), services_.plane->count(), vms_.size());
            loop.run_until([&stopping] { return stopping; });
        }
        for (const auto& vm : vms_) vm->server().close();
        loop.run_until([this] { return std::ranges::all_of(vms_, [](const auto& vm) { return vm->server().idle(); }); });
        log::info("stopped");
        return {};
    }

private:
    Result<json> answer(const json& request) {
        const auto command = request.at("command").get<std::string>();
        if (command != "stat") return fail(Cause::bad_command, "the daemon has no command '{}'", command);
        json devices = json::array({describe(host_.device())});
        devices.back()["kind"] = "host";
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
    SoftDevice host_;
    std::vector<std::unique_ptr<Vm>> vms_;
    EventLoop::Watch incident_watch_;
    EventLoop::Timer incident_pause_;
};

}  // namespace

Result<> run_daemon(const DaemonOptions& options) {
    PVROCE_TRY(check_distinct(options.vms));
    PVROCE_LET(folder, RuntimeDir::open());
    PVROCE_LET(lock, lock_folder(folder));
    PVROCE_LET(stop_signals, catch_stop_signals());
    allow_all_descriptors();
    PVROCE_LET(cores, start_eal(options.eal));
    PVROCE_LET(loop, EventLoop::create());
    PVROCE_LET(plane, DataPlane::start(cores, options.idle));
    auto workers = make_arena(*loop);
    Services services{folder, std::move(loop), std::move(plane), std::move(workers), {}, {}, {}};
    return Daemon{services}.serve(options, stop_signals);
}

}  // namespace pvroce::pmd
