#include "apps/common/command_line.hpp"
#include "apps/pvroce/commands.hpp"

namespace pvroce::apps {
namespace {

constexpr std::string_view program = "pvroce";

int dispatch(const std::vector<std::string>& arguments) {
    CLI::App app{"Uses and inspects the pvroce RDMA daemon.", std::string{program}};
    app.require_subcommand(1);
    app.footer("The daemon's sockets live in $PVROCE_RUNTIME_DIR.");

    QemuArgsOptions qemu;
    CLI::App* const qemu_args = app.add_subcommand("qemu-args", "Print QEMU's arguments for a VM, quoted for the shell");
    qemu_args->add_option("NAME", qemu.vm, "The VM, as named by pvroced --vm")->required();
    qemu_args->add_option("--ram", qemu.ram, "Add shared guest RAM of this size, such as 2G")->type_name("SIZE");
    qemu_args->add_option("--slot", qemu.slot, "The PCI slot for the two functions")->check(CLI::Range(1, 31))->capture_default_str();

    bool as_json = false;
    app.add_subcommand("stat", "Print each device's counters")->add_flag("--json", as_json, "As JSON");

    if (const auto status = parse(app, arguments)) return *status;
    const Result<int> outcome = RuntimeDir::open().and_then([&](const RuntimeDir& folder) {
        return qemu_args->parsed() ? print_qemu_args(folder, qemu) : print_statistics(folder, as_json);
    });
    return outcome ? *outcome : complain(program, outcome.error().message, exit_failure);
}

}  // namespace
}  // namespace pvroce::apps

int main(int count, char** arguments) { return pvroce::apps::run_main(pvroce::apps::program, count, arguments, pvroce::apps::dispatch); }
