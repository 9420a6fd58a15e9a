#include "pmd/statistics.hpp"

#include <nlohmann/json.hpp>

namespace pvroce::pmd {

nlohmann::json describe(const rm::Device& device) {
    using rm::Traffic;
    const rm::Counters& counters = device.counters;
    nlohmann::json errors = nlohmann::json::object();
    for (std::size_t index = 0; index < causes.size(); ++index) {
        if (const u64 count = counters.errors(static_cast<Cause>(index)))
            errors[std::string{causes[index].name}] = count;
    }
    return {{"name", device.name},
            {"mac", device.mac.text()},
            {"mtu", device.mtu.load()},
            {"clients", counters.clients.load()},
            {"qps", counters.qps.load()},
            {"cqs", counters.cqs.load()},
            {"mrs", counters.mrs.load()},
            {"commands", counters.commands.load()},
            {"doorbell_messages", counters.doorbell_messages.load()},
            {"tx_packets", counters.total(&Traffic::tx_packets)},
            {"tx_bytes", counters.total(&Traffic::tx_bytes)},
            {"rx_packets", counters.total(&Traffic::rx_packets)},
            {"rx_bytes", counters.total(&Traffic::rx_bytes)},
            {"completions", counters.total(&Traffic::completions)},
            {"error_completions", counters.total(&Traffic::error_completions)},
            {"retransmissions", counters.total(&Traffic::retransmissions)},
            {"duplicates", counters.total(&Traffic::duplicates)},
            {"errors", errors}};
}

}  // namespace pvroce::pmd
