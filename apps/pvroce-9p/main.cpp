#include <filesystem>

#include "apps/common/command_line.hpp"
#include "apps/pvroce-9p/listener.hpp"

namespace pvroce::apps {
namespace {

constexpr std::string_view program = "pvroce-9p";

int share_folder(const std::vector<std::string>& arguments) {
    if (arguments.size() == 3 && arguments[0] == ninep::Jail::supervisor_flag)
        return ninep::Jail::run_supervisor({arguments[1], arguments[2] == "ro"});

    CLI::App app{"Shares a folder with guests, by 9P over RDMA.", std::string{program}};
    app.footer("Start it under `pvroce run`. In a guest: mount -t 9p -o trans=rdma,port=5640 ADDRESS /mnt");
    ninep::Export exported;
    std::string address;
    u16 port = 5640;
    app.add_option("--export", exported.folder, "The folder")
        ->type_name("DIR")
        ->required()
        ->check(CLI::ExistingDirectory);
    app.add_option("--listen", address, "An address of the RDMA device. Whoever reaches it can mount")
        ->type_name("ADDRESS")
        ->required();
    app.add_option("--port", port, "The rdma_cm port")->check(CLI::Range(1, 65'535))->capture_default_str();
    app.add_flag("--read-only", exported.read_only, "Refuse every change");
    if (const auto status = parse(app, arguments)) return *status;

    exported.folder = std::filesystem::canonical(exported.folder);
    if (exported.folder == "/")
        return complain(program, "the root folder cannot be exported: name one below it", exit_usage);
    const Result<> outcome = ninep::serve(exported, address, port);
    return outcome ? 0 : complain(program, outcome.error());
}

}  // namespace
}  // namespace pvroce::apps

int main(int count, char** arguments) {
    return pvroce::apps::run_main(pvroce::apps::program, count, arguments, pvroce::apps::share_folder);
}
