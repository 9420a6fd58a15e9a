#include "daemon/admin/telemetry.hpp"

#include <rte_telemetry.h>
#include <rte_version.h>

#include <future>
#include <nlohmann/json.hpp>

namespace pvroce::daemon {
namespace {

using nlohmann::json;

// DPDK calls on threads of its own, with no context, and for as long as the process lives.
struct Source {
    std::mutex mutex;
    EventLoop* loop = nullptr;
    std::function<json()> statistics;
};

Source& source() {
    static auto* const only = new Source;
    return *only;
}

// Null if the daemon is stopping.
json fetch_statistics() {
    const auto answer = std::make_shared<std::promise<json>>();
    std::future<json> ready = answer->get_future();
    {
        const std::lock_guard lock{source().mutex};
        if (source().loop == nullptr) return nullptr;
        source().loop->post([answer] { answer->set_value(source().statistics ? source().statistics() : nullptr); });
    }
    return ready.wait_for(std::chrono::seconds{5}) == std::future_status::ready ? ready.get() : nullptr;
}

void add_count(rte_tel_data* reply, const std::string& name, u64 count) {
#if RTE_VERSION >= RTE_VERSION_NUM(23, 3, 0, 0)
    rte_tel_data_add_dict_uint(reply, name.c_str(), count);
#else
    rte_tel_data_add_dict_u64(reply, name.c_str(), count);
#endif
}

// Telemetry has only integers and strings, and little nesting. So seconds become microseconds, and names are joined.
void add_fields(rte_tel_data* reply, const json& object, const std::string& prefix = "") {
    for (const auto& field : object.items()) {
        const std::string name = prefix + field.key();
        const json& value = field.value();
        if (value.is_object()) {
            add_fields(reply, value, name + "_");
        } else if (value.is_string()) {
            rte_tel_data_add_dict_string(reply, name.c_str(), value.get<std::string>().c_str());
        } else if (value.is_number_float()) {
            add_count(reply, name.substr(0, name.rfind('_')) + "_microseconds",
                      static_cast<u64>(value.get<double>() * 1e6));
        } else if (!value.is_null()) {
            add_count(reply, name, value.is_boolean() ? static_cast<u64>(value.get<bool>()) : value.get<u64>());
        }
    }
}

int answer_command(const char* command, const char* parameter, rte_tel_data* reply) {
    json status = fetch_statistics();
    if (status.is_null()) return -EAGAIN;
    const std::string_view asked{command};
    if (asked == "/pvroce/devices") {
        rte_tel_data_start_array(reply, RTE_TEL_STRING_VAL);
        for (const json& device : status["devices"])
            rte_tel_data_add_array_string(reply, device["name"].get<std::string>().c_str());
        return 0;
    }
    json chosen = asked == "/pvroce/uplink" ? status["uplink"] : nullptr;
    const std::string wanted = parameter != nullptr ? parameter : "";
    for (const json& device : status["devices"]) {
        if (asked == "/pvroce/device" && device["name"] == wanted) chosen = device;
    }
    for (const json& core : status["cores"]) {
        if (asked == "/pvroce/core" && core["id"].dump() == wanted) chosen = core;
    }
    if (chosen.is_null()) return -EINVAL;
    rte_tel_data_start_dict(reply);
    add_fields(reply, chosen);
    return 0;
}

}  // namespace

Telemetry::Telemetry(EventLoop& loop, std::function<json()> statistics) {
    const std::lock_guard lock{source().mutex};
    source().loop = &loop;
    source().statistics = std::move(statistics);
    rte_telemetry_register_cmd("/pvroce/devices", answer_command, "Lists the RDMA devices. Takes no parameters");
    rte_telemetry_register_cmd("/pvroce/device", answer_command, "Gives a device's counters. Parameters: its name");
    rte_telemetry_register_cmd("/pvroce/core", answer_command, "Gives a poll core's busy time. Parameters: its id");
    rte_telemetry_register_cmd("/pvroce/uplink", answer_command, "Gives the uplink's counters. Takes no parameters");
}

Telemetry::~Telemetry() {
    const std::lock_guard lock{source().mutex};
    source().loop = nullptr;
    source().statistics = nullptr;
}

}  // namespace pvroce::daemon
