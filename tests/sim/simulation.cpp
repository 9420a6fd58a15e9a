#include "tests/sim/simulation.hpp"

#include "tests/sim/script.hpp"

namespace pvroce::sim {
namespace {

using namespace std::chrono_literals;

struct Connection {
    Connection(std::array<Node, 2>& nodes, const Conditions& chosen, Random& random, Record& record)
        : conditions{chosen},
          ends{End{nodes[0], chosen.type, random() % 4 == 0},
               End{nodes[random() % 8 == 0 ? 0 : 1], chosen.type, random() % 4 == 0}},
          streams{Stream{ends[0], ends[1], conditions, record}, Stream{ends[1], ends[0], conditions, record}},
          scripts{Script{streams[0], streams[1], random, record, random() % 3 == 0},
                  Script{streams[1], streams[0], random, record, false}} {
        // The other direction would be cut off at a moment that depends on timing.
        if (nodes[0].mode.is_comparable && scripts[0].has_error()) scripts[1].post_nothing();
        abi::QpAttributes attributes = harness::attributes_towards({}, {}, {});
        attributes.address.sgid_index = chosen.gid_index;
        attributes.path_mtu = abi::mtu_code(chosen.path_mtu);
        attributes.sq_psn = attributes.rq_psn = random() % 2 == 0 ? mask_24_bits - random() % 100 : random();
        attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 1 + random() % 4;
        attributes.min_rnr_timer = 1 + random() % 8;
        if (!chosen.is_lossy) {
            // With nothing lost, no retry is ever needed, however long a core is slow or stalled.
            attributes.timeout = 8;
            attributes.retry_count = 0;
        }
        for (const Stream& stream : streams)
            stream.from.node.program.connect(stream.from.qp, stream.to.node.program, stream.to.qp.number, attributes);
        ++record.counts[chosen.type == abi::QpType::rc ? "RC" : chosen.type == abi::QpType::uc ? "UC" : "UD"];
        for (const End& end : ends) record.counts["on SRQs"] += end.srq != nullptr ? 1 : 0;
    }

    [[nodiscard]] bool is_finished() const {
        return std::ranges::all_of(scripts, &Script::is_finished) && std::ranges::all_of(streams, &Stream::is_idle);
    }
    [[nodiscard]] bool uses_core(u32 core) const {
        return std::ranges::any_of(ends, [core](const End& end) { return end.node.program.core_of(end.qp) == core; });
    }

    Conditions conditions;
    std::array<End, 2> ends;
    std::array<Stream, 2> streams;
    std::array<Script, 2> scripts;
};

diag::FaultSpec choose_faults(Random& random) {
    const auto percent = [&random](u64 most) { return static_cast<double>(random() % (most + 1)) / 100; };
    const auto sometimes = [&random](double value) { return random() % 4 == 0 ? value : 0; };
    return {.drop = percent(20),
            .duplicate = percent(20),
            .reorder = percent(20),
            .corrupt = sometimes(percent(3)),
            .ecn = sometimes(percent(20)),
            .delay = random() % 3 * 40us,
            .rate = sometimes(0.01 + percent(300)),
            .seed = random()};
}

class Simulation {
public:
    Simulation(u64 seed, std::array<test::ProgramMemory, 2>& memory, const Mode& mode)
        : mode_{mode},
          random_{seed},
          luck_{~seed},
          nodes_{Node{cores_, memory[0], 1, random_, mode, luck_()},
                 Node{cores_, memory[1], 2, random_, mode, luck_()}} {
        cores_.use_fast_paths(mode.uses_fast_paths);
        cores_.allow_direct(mode.path != Path::wire);
        cores_.used = 1 + random_() % 2;
        cores_.keeps_peers_together = random_() % 2 == 0;
        cores_.turn_time = 1us * (random_() % 2 == 0 ? 0 : random_() % 2 == 0 ? 2 : random_() % 400);
        const bool has_faults =
            random_() % 3 != 0 && !mode.is_comparable && (mode.path == Path::wire || mode.path == Path::changing);
        if (has_faults) faults_ = {choose_faults(random_)};
        if (mode.path == Path::wire) cores_.set_faults(faults_);
        cores_.fences_system_calls = random_() % 2 == 0;
        if (random_() % 3 == 0) {
            cores_.blocks_for = [this, one_in = 2 + random_() % 40,
                                 own = Random{random_()}]() mutable -> std::optional<Duration> {
                if (own() % one_in != 0) return std::nullopt;
                ++record_.counts["blocked copies"];
                return own() % 2 == 0 ? own() % 100 * 1us : own() % 5 * 1ms;
            };
        }
        if (cores_.used == 2 && random_() % 2 == 0) stall_at_ = random_() % 4;
        if (cores_.used == 2 && random_() % 3 == 0 && !mode.is_comparable) move_at_ = random_() % 12;
        for (u64 count = 1 + random_() % 4; count != 0; --count) {
            const u64 kind = random_() % 8;
            // Frames that follow a QP to its new core can be passed by later ones.
            const Conditions conditions{kind == 0   ? abi::QpType::ud
                                        : kind == 1 ? abi::QpType::uc
                                                    : abi::QpType::rc,
                                        random_() % 2 == 0 ? 256U : 256U << random_() % 5,
                                        static_cast<u8>(random_() % 2), has_faults || move_at_};
            connections_.emplace_back(nodes_, conditions, random_, record_);
        }
        if (mode.path < Path::library) return;
        for (Node& node : nodes_) node.library.while_stopped = [this] { change_path(); };
        pair_some();
        if (!mode.is_comparable && luck_() % 4 == 0) polling_rests_at_ = luck_() % 4;
        // A program that is already polling.
        if (luck_() % 4 != 0) pass(1us);
    }

    Simulation(const Simulation&) = delete;
    Simulation& operator=(const Simulation&) = delete;
    ~Simulation() { cores_.blocks_for = {}; }

    Record run() {
        const u64 burst = random_() % 2 == 0 ? 4 : 16;
        Duration pause = 20us;
        for (u64 step = 0; !std::ranges::all_of(connections_, &Connection::is_finished); ++step, pause += pause / 16) {
            require(cores_.now - start_ < 10min, "a hang");
            disturb_cores(step);
            disturb_programs();
            for (Connection& connection : connections_) {
                for (const u32 side : {0, 1}) {
                    for (u64 count = random_() % burst; count != 0; --count) connection.scripts[side].step();
                    if (random_() % 3 != 0) connection.streams[side].post_receives();
                }
            }
            const auto has_posted_all = [](const Connection& each) {
                return std::ranges::all_of(each.scripts, &Script::is_finished);
            };
            // How many more steps there are depends on timing.
            if (mode_.is_comparable && std::ranges::all_of(connections_, has_posted_all)) post_receives();
            if (polling_rests_at_ == step && !cores_.stalled) pass_without_polling();
            // A program that polls at once finds messages that the daemon has not had time to take.
            if (mode_.path >= Path::library && luck_() % 2 == 0) check_completions();
            pass(pause);
        }
        finish();
        return record_;
    }

private:
    void pass(Duration duration) {
        cores_.pass(duration);
        check_completions();
    }

    // A card carries out what has been posted whether or not any program polls.
    void pass_without_polling() {
        post_receives();
        cores_.pass(1min);
        for (Connection& connection : connections_) {
            for (End& end : connection.ends)
                require(end.qp.sq.producer() == end.qp.sq.consumer(), "a hang: a request waits for a poll");
        }
        ++record_.counts["times without polling"];
    }

    void post_receives() {
        for (Connection& connection : connections_) {
            for (Stream& stream : connection.streams) stream.post_receives();
        }
    }

    // Most QPs get their pair at once, and the rest under traffic.
    void pair_some() {
        for (Connection& connection : connections_) {
            for (Stream& stream : connection.streams) {
                if (luck_() % 4 != 0) stream.from.pair_with(stream.to);
            }
        }
    }

    void change_path() {
        if (mode_.path != Path::changing || luck_() % 3 != 0) return;
        const u64 choice = luck_() % 4;
        cores_.allow_direct(choice != 0);
        cores_.set_faults(choice == 1 ? faults_ : std::vector<diag::FaultSpec>{});
        ++record_.counts["path changes"];
    }

    void disturb_programs() {
        if (mode_.path < Path::library) return;
        if (!cores_.stalled) pair_some();
        change_path();
        if (luck_() % 8 != 0) return;
        End& end = connections_[luck_() % connections_.size()].ends[luck_() % 2];
        end.node.library.arm(luck_() % 2 == 0 ? end.send_cq : end.recv_cq, luck_() % 2 == 0);
    }

    void check_completions() {
        for (Connection& connection : connections_) {
            for (Stream& stream : connection.streams) stream.check_completions(cores_.now - start_);
        }
    }

    void disturb_cores(u64 step) {
        if (stall_at_ == step) {
            cores_.stalled = random_() % 2;
            stall_ends_ = cores_.now + random_() % 20 * 1ms;
            ++record_.counts["stalls"];
        }
        // A stall lasts until the connections that have no part in it are through.
        const auto is_over = [this](const Connection& connection) {
            return connection.uses_core(*cores_.stalled) || connection.is_finished();
        };
        if (cores_.stalled && cores_.now >= stall_ends_ && std::ranges::all_of(connections_, is_over))
            cores_.stalled.reset();
        if (!move_at_ || step < *move_at_ || cores_.stalled) return;
        // A QP that uses the CQs of two groups joins them, so one moves with its work in flight.
        *move_at_ = step + 1 + random_() % 12;
        const End& one = connections_[random_() % connections_.size()].ends[random_() % 2];
        const End& other = connections_[random_() % connections_.size()].ends[random_() % 2];
        test::Program& program = one.node.program;
        if (&one.node != &other.node || program.core_of(one.qp) == program.core_of(other.qp)) return;
        program.make_qp(abi::QpType::rc, one.send_cq, other.send_cq, 1);
        ++record_.counts["moves"];
    }

    void finish() {
        cores_.stalled.reset();
        // Late copies must change nothing.
        post_receives();
        pass(1min);
        require(cores_.is_silent(), "a hang: packets go on after the last completion");
        const bool is_healthy =
            std::ranges::none_of(connections_, [](const auto& each) { return each.conditions.doomed != nullptr; });
        for (const Node& node : nodes_) require(!is_healthy || node.program.events.empty(), "a healthy QP failed");
        for (Connection& connection : connections_) {
            connection.conditions.has_ended = true;
            for (Stream& stream : connection.streams) {
                stream.from.node.program.set_state(stream.from.qp, abi::QpState::error);
                // Its flush shows that the unsignaled requests before it have gone.
                stream.post(std::make_shared<Request>(Request{{.opcode = PVRDMA_WR_RDMA_WRITE}}));
            }
        }
        pass(10ms);
        for (Connection& connection : connections_) {
            for (Stream& stream : connection.streams) stream.check_the_rest();
            for (Script& script : connection.scripts) script.check_atomics();
        }
        for (Node& node : nodes_) {
            for (const std::optional<Sges>& unfinished : node.receives)
                node.expect_anything(unfinished.value_or(Sges{}));
            node.check_all(record_);
            for (const abi::Event event : node.program.events) record_.history.mix(raw(event));
            std::ranges::sort(node.program.events);
            for (const abi::Event event : node.program.events) record_.outcome.mix(raw(event));
            record_.counts["library completions"] += node.library.completions;
            record_.counts["stopped programs"] += node.library.stops;
            record_.counts["packets"] += node.program.device.counters.total(&diag::Traffic::tx_packets);
            record_.counts["resent"] += node.program.device.counters.total(&diag::Traffic::retransmissions);
        }
    }

    test::SteppedCores& cores_ = test::SteppedCores::get();
    // Some timers fire at multiples of their interval, so a seed replays only if it always starts on a whole second.
    const Time start_ = cores_.now = std::chrono::ceil<std::chrono::seconds>(cores_.now);
    const Mode mode_;
    // The first chooses the work, and the second what differs between paths.
    Random random_;
    Random luck_;
    std::vector<diag::FaultSpec> faults_;
    Record record_;
    std::array<Node, 2> nodes_;
    std::deque<Connection> connections_;
    // These count steps.
    std::optional<u64> polling_rests_at_;
    std::optional<u64> stall_at_;
    std::optional<u64> move_at_;
    Time stall_ends_;
};

}  // namespace

Record simulate(u64 seed, const Mode& mode) {
    static std::array<test::ProgramMemory, 2> memory;
    try {
        return Simulation{seed, memory, mode}.run();
    } catch (const std::runtime_error& error) {
        constexpr std::array paths{"wire", "direct", "library", "changing"};
        throw std::runtime_error{fmt::format("{} ({} path{})", error.what(), paths.at(raw(mode.path)),
                                             mode.is_comparable ? ", comparable run" : "")};
    }
}

}  // namespace pvroce::sim
