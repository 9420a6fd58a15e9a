#include "apps/common/command_line.hpp"
#include "emu/base/log.hpp"
#include "pmd/daemon.hpp"

namespace pvroce::apps {
namespace {

constexpr std::string_view program = "pvroced";

int serve(std::vector<std::string> arguments) {
    pmd::DaemonOptions options;
    options.eal = take_eal_options(arguments);

    CLI::App app{"A software RDMA card for VMs and host programs.", std::string{program}};
    app.footer(
        "DPDK's EAL options go first, ended by --. For example: pvroced -l 2,3 --no-huge -- --vm a\n"
        "-a or --vdev there names the uplink port.\n"
        "Sockets live in $PVROCE_RUNTIME_DIR.");
    std::vector<std::string> vms;
    std::string idle = "auto";
    std::string level = "info";
    const std::map<std::string, pmd::Idle> idle_modes{
        {"auto", pmd::Idle::automatic}, {"poll", pmd::Idle::poll}, {"sleep", pmd::Idle::sleep}};
    const std::map<std::string, log::Level> levels{{"debug", log::Level::debug},
                                                   {"info", log::Level::info},
                                                   {"warning", log::Level::warning},
                                                   {"error", log::Level::error}};
    app.add_option("--vm", vms,
                   "Serve a VM. Keys: mac, mtu, vlan, addresses, doorbell, max-qps, max-cqs, max-mrs, max-memory")
        ->type_name("NAME[,key=value...]")
        ->allow_extra_args(false);
    app.add_option("--tap", options.tap, "Make this interface, by which host programs and VMs reach each other")
        ->type_name("NAME");
    app.add_option("--tap-vlan", options.tap_vlan, "Put the tap, and so the host device, on this VLAN")
        ->type_name("ID")
        ->check(CLI::Range(1, 4094))
        ->needs("--tap");
    app.add_option("--netdev", options.netdev, "Reach the wire through this kernel interface")->type_name("IFACE");
    // Between `pvroce run` and the daemon only.
    app.add_option("--on-demand", options.inherited_lock)->group("");
    app.add_option("--idle", idle, "What an idle poll core does")
        ->check(CLI::IsMember(idle_modes))
        ->capture_default_str();
    app.add_option("--log-level", level, "The least that is logged")
        ->check(CLI::IsMember(levels))
        ->capture_default_str();
    if (const auto status = parse(app, arguments)) return *status;

    log::set_level(levels.at(level));
    options.idle = idle_modes.at(idle);
    for (const std::string& text : vms) {
        auto spec = pmd::VmSpec::parse(text);
        if (!spec) return complain(program, spec.error().message, exit_usage);
        options.vms.push_back(std::move(*spec));
    }
    const Result<> outcome = pmd::run_daemon(options);
    return outcome ? 0 : complain(program, outcome.error().message, exit_failure);
}

}  // namespace
}  // namespace pvroce::apps

int main(int count, char** arguments) {
    return pvroce::apps::run_main(pvroce::apps::program, count, arguments, pvroce::apps::serve);
}
