// The subcommands of `pvroce`. Each gives the exit status.
#pragma once

#include "emu/base/runtime_dir.hpp"

namespace pvroce::apps {

struct QemuArgsOptions {
    std::string vm;
    std::string ram;
    unsigned slot = 16;
};

struct RunOptions {
    std::string memory = "copy";
    std::vector<std::string> command;
};

Result<int> run_command(const RuntimeDir& folder, const RunOptions& options);
Result<int> print_qemu_args(const RuntimeDir& folder, const QemuArgsOptions& options);
Result<int> print_statistics(const RuntimeDir& folder, bool as_json);

}  // namespace pvroce::apps
