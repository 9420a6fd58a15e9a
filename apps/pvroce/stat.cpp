// `pvroce stat` and `pvroce top`.
#include <fmt/core.h>

#include <thread>

#include "apps/pvroce/admin_client.hpp"
#include "apps/pvroce/commands.hpp"
#include "apps/pvroce/screen.hpp"
#include "apps/pvroce/status_view.hpp"
#include "emu/base/text.hpp"

namespace pvroce::apps {
namespace {

constexpr std::chrono::milliseconds first_interval{200};

Result<nlohmann::json> whole_status(AdminClient& daemon) {
    return daemon.ask({{"command", "stat"}, {"clients", true}});
}

}  // namespace

Result<int> print_statistics(const RuntimeDir& folder, Format format) {
    PVROCE_LET(daemon, AdminClient::connect(folder));
    PVROCE_LET(first, whole_status(daemon));
    if (format != Format::text) {
        fmt::print("{}", format == Format::json ? first.dump(2, ' ', true) + "\n" : prometheus_text(first));
        return 0;
    }
    std::this_thread::sleep_for(first_interval);
    PVROCE_LET(status, whole_status(daemon));
    for (const std::string& line : status_lines(status, first)) fmt::print("{}\n", line);
    return 0;
}

Result<int> watch_statistics(const RuntimeDir& folder, double interval_seconds) {
    PVROCE_LET(terminal, Screen::open());
    const auto interval = std::chrono::duration_cast<Duration>(std::chrono::duration<double>{interval_seconds});
    for (nlohmann::json before;;) {
        const auto status =
            AdminClient::connect(folder, {}).and_then([](AdminClient daemon) { return whole_status(daemon); });
        const auto lines =
            status ? status_lines(*status, before) : std::vector{"Waiting: " + printable(status.error().message)};
        if (!Screen::show(lines, status && before.is_null() ? std::min<Duration>(first_interval, interval) : interval))
            return 0;
        before = status.value_or(nullptr);
    }
}

}  // namespace pvroce::apps
