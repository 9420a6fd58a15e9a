#include <fmt/core.h>

#include "apps/pvroce/admin_client.hpp"
#include "apps/pvroce/commands.hpp"

namespace pvroce::apps {
namespace {

void print_table(const nlohmann::json& status) {
    constexpr std::array columns{"clients",    "qps",      "tx_packets",  "tx_bytes",
                                 "rx_packets", "rx_bytes", "completions", "retransmissions"};
    constexpr int width = 16;
    fmt::print("{:<{}}", "device", width);
    for (const char* const column : columns) fmt::print("{:>{}}", column, width);
    fmt::print("\n");
    nlohmann::json rows = status["devices"];
    if (!status["uplink"].is_null()) {
        rows.push_back(status["uplink"]);
        rows.back()["name"] = status["uplink"]["up"].get<bool>() ? "(uplink)" : "(uplink, down)";
    }
    for (const auto& device : rows) {
        fmt::print("{:<{}}", device["name"].get<std::string>(), width);
        for (const char* const column : columns)
            fmt::print("{:>{}}", device.contains(column) ? device[column].dump() : "-", width);
        fmt::print("\n");
        if (device.contains("offload")) {
            for (const auto& count : device["offload"].items())
                fmt::print("  {}: {}\n", count.key(), count.value().dump());
        }
        for (const auto& error : device["errors"].items()) fmt::print("  {}: {}\n", error.key(), error.value().dump());
    }
    for (const auto& fault : status["faults"])
        fmt::print("fault {} for the {}: {} hits\n", fault["spec"].dump(), fault["scope"].get<std::string>(),
                   fault["hits"].dump());
}

}  // namespace

Result<int> print_statistics(const RuntimeDir& folder, bool as_json) {
    PVROCE_LET(status, ask_daemon(folder, {{"command", "stat"}}));
    if (as_json) {
        fmt::print("{}\n", status.dump(2, ' ', true));
    } else {
        print_table(status);
    }
    return 0;
}

}  // namespace pvroce::apps
