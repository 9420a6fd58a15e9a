// simulator FIRST COUNT: random RC work through seeded faults, on virtual time, checked against a model.
#include "apps/pvroce-bench/virtual_network.hpp"
#include "emu/base/log.hpp"
#include "emu/base/text.hpp"
#include "tests/sim/stream.hpp"

namespace pvroce::sim {
namespace {

using namespace std::chrono_literals;

class Connection {
public:
    Connection(apps::VirtualNode& a, apps::VirtualNode& b) : ends{End{a}, End{b}} {}

    // A reset leaves nothing of the last seed but its memory, so each seed can be replayed alone.
    void connect(Random& random) {
        const u32 path_mtu = 256U << random() % 5;
        const auto psn = static_cast<u32>(random() % 2 == 0 ? mask_24_bits - random() % 100 : random());
        const auto reads = static_cast<u8>(1 + random() % 4);
        const auto family = static_cast<u8>(random() % 2);
        for (const u32 side : {0, 1}) {
            End& end = ends[side];
            const End& peer = ends[1 - side];
            end.node.driver.modify(end.qp, abi::qp_mask::state, {.state = abi::QpState::reset});
            end.qp.sq.head = end.qp.sq.tail = end.qp.rq.head = end.qp.rq.tail = 0;
            abi::QpAttributes attributes =
                apps::attributes_towards(peer.node.device.mac, peer.node.address(family), peer.qp.number);
            attributes.address.sgid_index = family;
            attributes.path_mtu = abi::mtu_code(path_mtu);
            attributes.sq_psn = attributes.rq_psn = psn;
            attributes.max_rd_atomic = attributes.max_dest_rd_atomic = reads;
            end.node.driver.bring_up(end.qp, attributes);
            streams[side].begin(random() % 24, path_mtu);
        }
    }

    std::array<End, 2> ends;
    std::array<Stream, 2> streams{Stream{ends[0], ends[1], 0}, Stream{ends[1], ends[0], stream_bytes}};
};

pmd::FaultSpec choose_faults(Random& random) {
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
    Simulation() {
        for (u32 count = 0; count < 4; ++count) connections_.emplace_back(a_, b_);
    }

    void run(u64 seed) {
        Random random{seed};
        network_.faults.clear();
        network_.faults.emplace_back(choose_faults(random));
        const std::ranges::subrange connections{
            connections_.begin(), connections_.begin() + 1 + static_cast<long>(random() % connections_.size())};
        std::vector<Stream*> streams;
        for (Connection& connection : connections) {
            connection.connect(random);
            for (Stream& stream : connection.streams) streams.push_back(&stream);
        }

        const Time limit = network_.now + 10min;
        for (Duration step = 20us; !std::ranges::all_of(streams, &Stream::is_finished); step += step / 64) {
            if (network_.now > limit) throw std::runtime_error{"a hang"};
            for (Stream* const stream : streams) {
                for (u64 count = random() % 4; count != 0; --count) stream->post(random);
                if (random() % 3 != 0) stream->post_receives();
            }
            network_.pass(step);
            for (Stream* const stream : streams) stream->check_completions();
        }
        // Late copies must change nothing.
        network_.pass(1min);
        if (!network_.is_silent()) throw std::runtime_error{"a hang: packets go on after the last completion"};
        for (Stream* const stream : streams) stream->check_completions();
        for (const Connection& connection : connections) {
            for (const End& end : connection.ends) end.check(0, 2 * stream_bytes);
        }
    }

    [[nodiscard]] u64 total(rm::Counter rm::Traffic::* counter) const {
        return a_.device.counters.total(counter) + b_.device.counters.total(counter);
    }

private:
    apps::VirtualNetwork network_;
    apps::VirtualNode a_{network_, 1, u64{64} << 20};
    apps::VirtualNode b_{network_, 2, u64{64} << 20};
    std::deque<Connection> connections_;
};

int simulate(u64 first, u64 count) {
    log::set_level(log::Level::warning);
    Simulation simulation;
    for (u64 seed = first; seed - first < count; ++seed) {
        try {
            simulation.run(seed);
        } catch (const std::exception& error) {
            fmt::print("seed {}: {}. To replay it: simulator {} 1\n", seed, error.what(), seed);
            return 1;
        }
    }
    using rm::Traffic;
    fmt::print("{} seeds passed: {} completions, {} packets, {} resent\n", count,
               simulation.total(&Traffic::completions), simulation.total(&Traffic::tx_packets),
               simulation.total(&Traffic::retransmissions));
    return 0;
}

}  // namespace
}  // namespace pvroce::sim

// NOLINTNEXTLINE(bugprone-exception-escape): a failure to set up may as well end the program.
int main(int count, char** arguments) {
    using pvroce::u64;
    const auto first = count == 3 ? pvroce::parse_number<u64>(arguments[1]) : std::nullopt;
    const auto seeds = count == 3 ? pvroce::parse_number<u64>(arguments[2]) : std::nullopt;
    if (first && seeds) return pvroce::sim::simulate(*first, *seeds);
    fmt::print(stderr, "usage: simulator FIRST_SEED COUNT\n");
    return 2;
}
