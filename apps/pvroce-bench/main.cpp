#include <nlohmann/json.hpp>

#include "apps/common/command_line.hpp"
#include "apps/pvroce-bench/direct_writes.hpp"
#include "apps/pvroce-bench/floor.hpp"
#include "apps/pvroce-bench/simulated_link.hpp"
#include "emu/base/log.hpp"
#include "emu/wire/icrc.hpp"
#include "harness/workload.hpp"

namespace pvroce::apps {
namespace {

constexpr std::string_view program = "pvroce-bench";

struct Plan {
    std::vector<std::string> verbs{"write", "read", "send"};
    std::vector<u32> sizes{65'536, 64};
    std::string path = "direct";
    harness::WorkloadOptions workload;
    double seconds = 0.2;
    u32 repeats = 5;
    std::optional<diag::FaultSpec> fault;
    bool as_json = false;
    bool latency = false;
    bool apart = false;
    bool copy_floor = false;
};

const std::map<std::string, harness::Verb>& verbs_by_name() {
    static const std::map<std::string, harness::Verb> verbs{
        {"write", harness::Verb::write}, {"read", harness::Verb::read}, {"send", harness::Verb::send}};
    return verbs;
}

double run_with_fault(pmd::DataPlane& plane, const Plan& plan, harness::Workload& workload, Duration duration) {
    using Set = pmd::Instruments::Set;
    if (!plan.fault) return workload.run(duration);
    plane.instruments().change(plane,
                               [&plan](Set& set) { set.faults = {std::make_shared<diag::FaultRule>(*plan.fault)}; });
    const double rate = workload.run(duration);
    plane.instruments().change(plane, [](Set& set) { set.faults.clear(); });
    return rate;
}

Duration run_length(const Plan& plan) {
    return std::chrono::duration_cast<Duration>(std::chrono::duration<double>{plan.seconds});
}

double checked_rate(pmd::DataPlane& plane, const Plan& plan, harness::WorkloadOptions options) {
    constexpr u64 most_checked_memory = u64{256} << 20;
    options.checked = true;
    while (options.depth > 1 && u64{options.qps} * options.depth * options.size > most_checked_memory)
        options.depth /= 2;
    harness::Workload workload{plane, options};
    return run_with_fault(plane, plan, workload, run_length(plan));
}

void print_offload(pmd::DataPlane& plane, const Plan& plan) {
    harness::WorkloadOptions options = plan.workload;
    options.size = plan.sizes.front();
    DirectWrites direct{options};
    harness::Workload offloaded{plane, options};
    double best = 0;
    double best_direct = 0;
    for (u32 i = 0; i < plan.repeats; ++i) {
        best_direct = std::max(best_direct, direct.run(run_length(plan)));
        best = std::max(best, offloaded.run(run_length(plan)));
    }
    const double gigabits_each = options.size * 8e-9;
    const double checked = checked_rate(plane, plan, options);
    const nlohmann::json row{{"card", options.card},
                             {"size", options.size},
                             {"gigabits_per_second", best * gigabits_each},
                             {"direct_gigabits_per_second", best_direct * gigabits_each},
                             {"share_of_direct", best / best_direct},
                             {"checked_messages_per_second", checked}};
    if (plan.as_json) return fmt::print("{}\n", nlohmann::json{{"offload", row}}.dump(2));
    fmt::print("WRITEs of {} bytes on {}: {:.3f} Gb/s offloaded, {:.3f} Gb/s direct, {:.0f}%; {:.3f} Gb/s checked\n",
               options.size, options.card, best * gigabits_each, best_direct * gigabits_each, 100 * best / best_direct,
               checked * gigabits_each);
}

// The workload and its baseline are measured in turn, and the best result of each is compared, because the machine's
// speed drifts.
nlohmann::json measure(pmd::DataPlane& plane, const Plan& plan, const std::string& verb, u32 size) {
    const Duration duration = run_length(plan);
    harness::WorkloadOptions options = plan.workload;
    options.verb = verbs_by_name().at(verb);
    options.size = size;
    double best = 0;
    double best_floor = 0;
    double best_memcpy = 0;
    double best_with_fault = 0;
    double best_copy_floor = 0;
    Duration shortest = Duration::max();
    {
        harness::Workload workload{plane, options};
        for (u32 i = 0; i < plan.repeats; ++i) {
            best_floor = std::max(
                best_floor, measure_floor(workload.source(), workload.destination(), size, options.mtu, duration));
            best_memcpy =
                std::max(best_memcpy, measure_memcpy(workload.source(), workload.destination(), size, duration / 2));
            best = std::max(best, workload.run(duration));
            if (plan.latency) shortest = std::min(shortest, workload.latency(duration));
            if (plan.copy_floor)
                best_copy_floor = std::max(
                    best_copy_floor,
                    measure_copy_floor(workload.source(), workload.destination(), size, options.mtu, duration));
            if (plan.fault)
                best_with_fault = std::max(best_with_fault, run_with_fault(plane, plan, workload, duration));
        }
    }
    const double checked = checked_rate(plane, plan, options);
    const double gigabits_each = size * 8e-9;
    nlohmann::json row{{"verb", verb},
                       {"size", size},
                       {"messages_per_second", best},
                       {"gigabits_per_second", best * gigabits_each},
                       {"floor_messages_per_second", best_floor},
                       {"floor_gigabits_per_second", best_floor * gigabits_each},
                       {"share_of_floor", best / best_floor},
                       {"memcpy_gigabits_per_second", best_memcpy * gigabits_each},
                       {"share_of_memcpy", best / best_memcpy},
                       {"checked_messages_per_second", checked}};
    if (plan.fault) row["share_kept_with_fault"] = best_with_fault / best;
    if (plan.copy_floor) row["copy_floor_gigabits_per_second"] = best_copy_floor * gigabits_each;
    if (plan.latency) row["latency_microseconds"] = std::chrono::duration<double, std::micro>{shortest}.count();
    return row;
}

void print_row(const nlohmann::json& row) {
    const auto number = [&row](const char* name) { return row[name].get<double>(); };
    fmt::print("{:<6}{:>9}{:>10.2f}{:>10.3f}{:>12.2f}{:>12.3f}{:>9.0f}%{:>10.0f}%{:>14.3f}",
               row["verb"].get<std::string>(), row["size"].get<u32>(), number("gigabits_per_second"),
               number("messages_per_second") / 1e6, number("floor_gigabits_per_second"),
               number("floor_messages_per_second") / 1e6, 100 * number("share_of_floor"),
               100 * number("share_of_memcpy"), number("checked_messages_per_second") / 1e6);
    if (row.contains("share_kept_with_fault")) fmt::print("{:>15.0f}%", 100 * number("share_kept_with_fault"));
    if (row.contains("copy_floor_gigabits_per_second"))
        fmt::print("  copy floor {:.2f} Gb/s", number("copy_floor_gigabits_per_second"));
    if (row.contains("latency_microseconds")) fmt::print("  latency {:.3f} us", number("latency_microseconds"));
    fmt::print("\n");
}

void print_incast(u32 senders, const std::vector<double>& speeds, bool as_json) {
    nlohmann::json rows = nlohmann::json::array();
    for (const double gigabits : speeds) {
        const auto [busy, fairness, failed, resent, cnps] = simulate_incast(senders, gigabits);
        rows.push_back({{"senders", senders},
                        {"link_gigabits", gigabits},
                        {"busy", busy},
                        {"fairness", fairness},
                        {"failed_qps", failed},
                        {"retransmissions", resent},
                        {"cnps", cnps}});
        if (as_json) continue;
        fmt::print("{} to 1 at {} Gb/s: link {:.1f}% busy, fairness {:.3f}, {} QPs failed, {} resends, {} CNPs\n",
                   senders, gigabits, 100 * busy, fairness, failed, resent, cnps);
    }
    if (as_json) fmt::print("{}\n", nlohmann::json{{"incast", rows}}.dump(2));
}

void print_long_links(const Plan& plan, const std::vector<double>& speeds, const std::vector<double>& round_trips,
                      const std::vector<double>& losses) {
    nlohmann::json rows = nlohmann::json::array();
    const auto simulate = [&](const std::string& verb, double gigabits, double milliseconds, double percent) {
        const Duration round_trip{static_cast<Duration::rep>(milliseconds * 1e6)};
        const auto [goodput, has_failed, resent] =
            simulate_long_link({gigabits, round_trip, percent / 100, plan.workload.mtu, verbs_by_name().at(verb)});
        rows.push_back({{"verb", verb},
                        {"link_gigabits", gigabits},
                        {"round_trip_milliseconds", milliseconds},
                        {"loss_percent", percent},
                        {"mtu", plan.workload.mtu},
                        {"goodput", goodput},
                        {"failed", has_failed},
                        {"retransmissions", resent}});
        if (plan.as_json) return;
        fmt::print("{} at {} Gb/s, {} ms round trip, {}% loss: {:.1f}% of the link, {} resends{}\n", verb, gigabits,
                   milliseconds, percent, 100 * goodput, resent, has_failed ? ", and the QP failed" : "");
    };
    for (const std::string& verb : plan.verbs) {
        // A SEND recovers from loss just as a WRITE does.
        if (verb == "send") continue;
        for (const double gigabits : speeds) {
            for (const double milliseconds : round_trips) {
                for (const double percent : losses) simulate(verb, gigabits, milliseconds, percent);
            }
        }
    }
    if (plan.as_json) fmt::print("{}\n", nlohmann::json{{"long_link", rows}}.dump(2));
}

Result<> run_plan(const Plan& plan, const std::vector<std::string>& eal_options) {
    PVROCE_LET(cores, pmd::start_eal(eal_options));
    PVROCE_LET(plane, pmd::DataPlane::start(cores, pmd::Idle::automatic));
    plane->keeps_peers_together = !plan.apart;
    plane->instruments().allows_direct = plan.path == "direct";
    if (!plan.workload.card.empty()) {
        print_offload(*plane, plan);
        return {};
    }
    if (!plan.as_json) {
        fmt::print("{:<6}{:>9}{:>10}{:>10}{:>12}{:>12}{:>10}{:>11}{:>14}{}\n", "verb", "bytes", "Gb/s", "M/s",
                   "floor Gb/s", "floor M/s", "of floor", "of memcpy", "checked M/s",
                   plan.fault ? " kept with fault" : "");
    }
    nlohmann::json rows = nlohmann::json::array();
    for (const u32 size : plan.sizes) {
        for (const std::string& verb : plan.verbs) {
            rows.push_back(measure(*plane, plan, verb, size));
            if (!plan.as_json) print_row(rows.back());
        }
    }
    if (plan.as_json)
        fmt::print(
            "{}\n",
            nlohmann::json{
                {"poll_cores", cores.size()}, {"crc", wire::crc_path.name}, {"path", plan.path}, {"results", rows}}
                .dump(2));
    return {};
}

int benchmark(std::vector<std::string> arguments) {
    const std::vector<std::string> eal_options = take_eal_options(arguments);
    Plan plan;
    harness::WorkloadOptions& workload = plan.workload;
    CLI::App app{"Times the daemon's poll loop on RC traffic from real PVRDMA rings, against memcpy and the CRC alone.",
                 std::string{program}};
    app.footer("DPDK's EAL options go first, ended by --.");
    app.option_defaults()->always_capture_default();
    app.add_option("--verb", plan.verbs, "Operations")->check(CLI::IsMember(verbs_by_name()))->delimiter(',');
    app.add_option("--size", plan.sizes, "Message sizes in bytes")->check(CLI::Range(1U, 1U << 26))->delimiter(',');
    app.add_option("--path", plan.path, "Whether messages are copied directly, or go as RoCEv2 frames")
        ->check(CLI::IsMember({"direct", "wire"}));
    app.add_option("--mtu", workload.mtu, "Path MTU")->check(CLI::IsMember({256, 512, 1024, 2048, 4096}));
    app.add_option("--qps", workload.qps, "Busy QP pairs")->check(CLI::Range(1, 4096));
    app.add_option("--idle-qps", workload.idle_qps, "Connected QP pairs that send nothing")
        ->check(CLI::Range(0, 32'000));
    app.add_option("--cqs", workload.cqs, "CQs at each end, among which the QPs are dealt")->check(CLI::Range(1, 32));
    app.add_flag("--apart", plan.apart, "Leave the two ends on different poll cores");
    app.add_flag("--nap", workload.naps, "Sleep after an empty poll, to leave every CPU to the poll cores");
    app.add_flag("--copy-floor", plan.copy_floor, "Also measure the floor of --memory=copy");
    app.add_flag("--latency", plan.latency, "Also measure the one-way latency, of WRITEs only");
    app.add_option("--depth", workload.depth, "Requests outstanding on each QP")
        ->check(CLI::IsMember({1, 2, 4, 8, 16, 32, 64, 128, 256, 512}));
    app.add_option("--memory", workload.memory, "Bytes that the messages go round in")
        ->check(CLI::Range(u64{0}, u64{1} << 30));
    app.add_option("--seconds", plan.seconds, "Length of one run")->check(CLI::Range(0.001, 600.0));
    app.add_option("--repeat", plan.repeats, "Runs, of which the best counts")->check(CLI::Range(1, 1000));
    std::string fault;
    app.add_option("--fault", fault, "Also run with this fault, and give the share of the rate that is kept")
        ->type_name("SPEC");
    u32 senders = 0;
    std::vector<double> speeds{1, 25, 100};
    app.add_option("--incast", senders, "Instead, simulate this many senders and one receiver")
        ->check(CLI::Range(1, 250));
    std::vector<double> round_trips;
    std::vector<double> losses{0, 0.01, 0.1, 1};
    app.add_option("--round-trip", round_trips, "Instead, simulate one QP on a link with these round trips, in ms")
        ->check(CLI::Range(0.001, 50.0))
        ->delimiter(',')
        ->excludes("--incast");
    app.add_option("--loss", losses, "That link's losses, in percent")->check(CLI::Range(0.0, 50.0))->delimiter(',');
    app.add_option("--link", speeds, "The simulated link, in Gb/s")->check(CLI::Range(0.1, 100.0))->delimiter(',');
    app.add_option("--offload", workload.card,
                   "Instead, compare WRITEs of the first size through this card with direct ones")
        ->type_name("DEVICE")
        ->excludes("--verb", "--qps", "--idle-qps", "--memory", "--fault", "--incast");
    app.add_flag("--json", plan.as_json, "Print JSON");
    if (const auto status = parse(app, arguments)) return *status;

    if (plan.latency) plan.verbs = {"write"};
    log::set_level(log::Level::warning);
    if (senders != 0) {
        print_incast(senders, speeds, plan.as_json);
        return 0;
    }
    if (!round_trips.empty()) {
        print_long_links(plan, speeds, round_trips, losses);
        return 0;
    }
    if (!fault.empty()) {
        const auto spec = diag::FaultSpec::parse(fault);
        if (!spec) return complain(program, spec.error().message, exit_usage);
        plan.fault = *spec;
    }
    const Result<> outcome = run_plan(plan, eal_options);
    return outcome ? 0 : complain(program, outcome.error().message, exit_failure);
}

}  // namespace
}  // namespace pvroce::apps

int main(int count, char** arguments) {
    return pvroce::apps::run_main(pvroce::apps::program, count, arguments, pvroce::apps::benchmark);
}
