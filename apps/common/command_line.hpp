// What the programs' main functions share.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdio>
#include <optional>

#include "apps/common/udp_flags.hpp"
#include "emu/base/error.hpp"
#include "emu/base/text.hpp"

namespace pvroce::apps {

inline constexpr int exit_failure = 1;
inline constexpr int exit_usage = 2;

inline int complain(std::string_view program, std::string_view message, int status) {
    std::fputs((std::string{program} + ": " + printable(message) + "\n").c_str(), stderr);
    return status;
}

inline int complain(std::string_view program, const Error& error) {
    return complain(program, error.message, error.cause == Cause::bad_usage ? exit_usage : exit_failure);
}

inline void add_udp_options(CLI::App& app, UdpFlags& flags) {
    app.add_option_function<std::string>(
           "--udp", [&flags](const std::string& text) { flags.address = text; },
           "Reach other machines by RoCEv2 on UDP port 4791, of this address or prefix, or of all")
        ->type_name("[ADDRESS]")
        ->expected(0, 1);
    app.add_option("--udp-peers", flags.peers, "Hear only these addresses on that port")
        ->type_name("PREFIX[+PREFIX...]");
    app.add_option("--udp-segmentation", flags.segmentation,
                   "Whether the kernel is handed several packets at once. It is on by default")
        ->transform(CLI::IsMember({"on", "off"}, CLI::ignore_case));
}

// Removes and gives what stands before `--`.
inline std::vector<std::string> take_eal_options(std::vector<std::string>& arguments) {
    const auto dashes = std::ranges::find(arguments, "--");
    if (dashes == arguments.end()) return {};
    std::vector<std::string> options{arguments.begin(), dashes};
    arguments.erase(arguments.begin(), dashes + 1);
    return options;
}

// Gives an exit status if the program has nothing more to do.
inline std::optional<int> parse(CLI::App& app, std::vector<std::string> arguments) {
    app.set_version_flag("--version", app.get_name() + " " PVROCE_VERSION);
    // CLI11 takes them last first.
    std::ranges::reverse(arguments);
    try {
        app.parse(arguments);
    } catch (const CLI::Success& request) {
        return app.exit(request);
    } catch (const CLI::ParseError& error) {
        return complain(app.get_name(), std::string{error.what()} + " (see " + app.get_name() + " --help)", exit_usage);
    }
    return std::nullopt;
}

template <class Main>
int run_main(std::string_view program, int count, char** arguments, Main main) {
    try {
        return main(std::vector<std::string>{arguments + 1, arguments + count});
    } catch (const std::exception& error) {
        return complain(program, error.what(), exit_failure);
    }
}

}  // namespace pvroce::apps
