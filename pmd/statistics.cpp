#include "pmd/statistics.hpp"

#include <nlohmann/json.hpp>

namespace pvroce::pmd {
namespace {

nlohmann::json errors_in(const rm::Counters& counters) {
    nlohmann::json errors = nlohmann::json::object();
    for (std::size_t index = 0; index < causes.size(); ++index) {
        if (const u64 count = counters.errors(static_cast<Cause>(index)))
            errors[std::string{causes[index].name}] = count;
    }
    return errors;
}

}  // namespace

nlohmann::json describe(Uplink& uplink) {
    const Uplink::Totals totals = uplink.totals();
    return {{"name", uplink.name},
            {"driver", uplink.driver},
            {"up", uplink.up.load()},
            {"mtu", uplink.mtu.load()},
            {"queues", uplink.queues},
            {"tx_packets", totals.tx_packets},
            {"tx_bytes", totals.tx_bytes},
            {"rx_packets", totals.rx_packets},
            {"rx_bytes", totals.rx_bytes},
            {"rx_missed", totals.rx_missed},
            {"ecn_marks", uplink.ecn_marks.load()},
            {"errors", errors_in(uplink.counters)}};
}

nlohmann::json describe(const offload::Backend& backend) {
    const offload::Counters& counters = backend.counters();
    return {{"card_present", backend.has_card()},
            {"mad_relay", backend.relays_mads()},
            {"posted_sends", counters.posted_sends.value()},
            {"posted_receives", counters.posted_receives.value()},
            {"mads_sent", counters.mads_sent.load()},
            {"mads_received", counters.mads_received.load()},
            {"mads_dropped", counters.mads_dropped.load()},
            {"mads_for_no_vm", backend.unrouted_mads()}};
}

nlohmann::json describe(const rm::Device& device) {
    using rm::Traffic;
    const rm::Counters& counters = device.counters;
    return {{"name", device.name},
            {"mac", device.mac.text()},
            {"mtu", device.mtu.load()},
            {"port_up", device.port_is_up()},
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
            {"cnps_sent", counters.total(&Traffic::cnps_sent)},
            {"cnps_received", counters.total(&Traffic::cnps_received)},
            {"errors", errors_in(counters)}};
}

}  // namespace pvroce::pmd
