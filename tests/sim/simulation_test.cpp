// Random RC work through a link that loses, repeats and reorders, checked against a plain model.
// PVROCE_SEEDS=FIRST,COUNT chooses the seeds.
#include <random>

#include "emu/base/text.hpp"
#include "tests/support/rig.hpp"

namespace pvroce::test {
namespace {

constexpr u32 depth = 16;
// Each request has a slot of its own at both ends. The atomics of a direction share the word after the slots.
constexpr u32 slot_size = 9000;
constexpr u32 counter_offset = depth * slot_size;
constexpr u32 half = counter_offset + sizeof(u64);

using Random = std::mt19937_64;

// One direction of a connection. It uses one half of each end's buffer.
class Stream {
public:
    Stream(End& from, End& to, u32 base) : from_{from}, to_{to}, base_{base} {}

    void post(Random& random, u32 path_mtu, std::vector<u8>& local, std::vector<u8>& remote) {
        constexpr std::array opcodes{
            PVRDMA_WR_SEND,      PVRDMA_WR_SEND_WITH_IMM,        PVRDMA_WR_RDMA_WRITE, PVRDMA_WR_RDMA_WRITE_WITH_IMM,
            PVRDMA_WR_RDMA_READ, PVRDMA_WR_ATOMIC_FETCH_AND_ADD, PVRDMA_WR_RDMA_READ};
        const u32 opcode = opcodes[random() % opcodes.size()];
        const u64 id = posted_++;
        const u32 at = base_ + static_cast<u32>(id) * slot_size;
        const auto size =
            static_cast<u32>(random() % 2 == 0 ? random() % 3 * path_mtu + random() % 2 : random() % slot_size);
        const Data data = pattern(size, static_cast<u32>(random()));
        const u32 cut = size == 0 ? 0 : random() % size;
        Sges sges{from_.buffer.sge(at, cut), from_.buffer.sge(at + cut, size - cut)};
        abi::SendWqe wqe = rdma(opcode, to_.buffer.address(at), to_.buffer.key);
        if (opcode == PVRDMA_WR_ATOMIC_FETCH_AND_ADD) {
            const u32 counter = base_ + counter_offset;
            wqe = atomic(opcode, to_.buffer.address(counter), to_.buffer.key, id + 1);
            sges = {from_.buffer.sge(at, sizeof(u64))};
            store(&local[at], load<u64>(&remote[counter]));
            store(&remote[counter], load<u64>(&remote[counter]) + id + 1);
        } else {
            (opcode == PVRDMA_WR_RDMA_READ ? to_ : from_).write(at, data);
            std::ranges::copy(data, &local[at]);
            std::ranges::copy(data, &remote[at]);
        }
        wqe.wr_id = id;
        wqe.ex.imm_data = static_cast<u32>(id);
        wqe.send_flags =
            (random() % 3 != 0 ? abi::send_flag::signaled : 0) | (random() % 8 == 0 ? abi::send_flag::fence : 0);
        if ((wqe.send_flags & abi::send_flag::signaled) != 0) sends.push_back(id);
        if (opcode == PVRDMA_WR_SEND || opcode == PVRDMA_WR_SEND_WITH_IMM || opcode == PVRDMA_WR_RDMA_WRITE_WITH_IMM) {
            receives.emplace_back(id, size);
            unposted_.emplace_back(id, to_.buffer.sge(at, slot_size));
        }
        from_.send(wqe, sges);
    }

    // Receives come late, so that RNR NAKs are part of the mix.
    void post_receives() {
        for (const auto& [id, sge] : std::exchange(unposted_, {})) to_.expect(id, {sge});
    }

    [[nodiscard]] bool is_full() const { return posted_ == depth; }
    [[nodiscard]] bool is_finished() const { return is_full() && from_.qp.sq.refresh_head() == depth; }

    // The completions that are due, in order.
    std::vector<u64> sends;
    std::vector<std::pair<u64, u32>> receives;

private:
    End& from_;
    End& to_;
    u32 base_;
    u32 posted_ = 0;
    std::vector<std::pair<u64, abi::Sge>> unposted_;
};

struct Connection {
    Connection(Rig& rig, Random& random)
        : ends{End{rig.a, {.depth = depth, .sges = 2}, 2 * half}, End{rig.b, {.depth = depth, .sges = 2}, 2 * half}},
          path_mtu{256U << random() % 5} {
        const auto psn = static_cast<u32>(random() % 2 == 0 ? mask_24_bits - random() % 50 : random());
        const auto reads = static_cast<u8>(1 + random() % 4);
        Rig::connect(ends[0], ends[1], [&](abi::QpAttributes& attributes) {
            attributes.path_mtu = abi::mtu_code(path_mtu);
            attributes.sq_psn = attributes.rq_psn = psn;
            attributes.max_rd_atomic = attributes.max_dest_rd_atomic = reads;
        });
    }

    void check() {
        for (const u32 side : {0, 1}) {
            std::vector<u64> sends;
            std::vector<std::pair<u64, u32>> receives;
            for (const abi::Cqe& entry : ends[side].completions()) {
                ASSERT_EQ(entry.status, success) << causes.at(entry.vendor_err).name;
                if (entry.opcode >= PVRDMA_WC_RECV) receives.emplace_back(entry.wr_id, entry.byte_len);
                if (entry.opcode < PVRDMA_WC_RECV) sends.push_back(entry.wr_id);
                ASSERT_TRUE((entry.wc_flags & PVRDMA_WC_WITH_IMM) == 0 || entry.imm_data == entry.wr_id);
            }
            ASSERT_EQ(sends, streams[side].sends);
            ASSERT_EQ(receives, streams[1 - side].receives);
            ASSERT_EQ(std::memcmp(ends[side].buffer.bytes.data(), models[side].data(), 2 * half), 0) << "a wrong byte";
        }
    }

    std::array<End, 2> ends;
    u32 path_mtu;
    std::array<Stream, 2> streams{Stream{ends[0], ends[1], 0}, Stream{ends[1], ends[0], half}};
    std::array<Data, 2> models{Data(2 * half), Data(2 * half)};
};

void simulate(u64 seed) {
    Random random{seed};
    Rig rig;
    const std::array percent{random() % 21, random() % 21, random() % 21};
    std::multimap<Time, Data> delayed;
    rig.link_burst = static_cast<u32>(1 + random() % 64);
    rig.link = [&](const Frame& frame) {
        const auto [loses, repeats, reorders] =
            std::array{random() % 100 < percent[0], random() % 100 < percent[1], random() % 100 < percent[2]};
        if (!loses && (repeats || reorders)) delayed.emplace(rig.now + random() % 400 * 1us, frame.bytes);
        return !loses && !reorders;
    };
    std::deque<Connection> connections;
    for (u64 count = 1 + random() % 3; count != 0; --count) connections.emplace_back(rig, random);

    const auto is_finished = [](const Connection& each) {
        return each.streams[0].is_finished() && each.streams[1].is_finished();
    };
    for (Duration step = 20us; !std::ranges::all_of(connections, is_finished) || !delayed.empty();) {
        ASSERT_LT(rig.now, Time{1min}) << "a hang";
        for (Connection& connection : connections) {
            const u64 side = random() % 2;
            Stream& stream = connection.streams[side];
            for (u64 count = random() % 6; count != 0 && !stream.is_full(); --count) {
                stream.post(random, connection.path_mtu, connection.models[side], connection.models[1 - side]);
            }
            if (random() % 3 != 0) stream.post_receives();
        }
        rig.pass(step);
        step += step / 64;
        while (!delayed.empty() && delayed.begin()->first <= rig.now)
            rig.deliver(delayed.extract(delayed.begin()).mapped());
    }
    rig.pass(1min);
    for (Connection& connection : connections) connection.check();
}

}  // namespace

TEST(Simulation, NoSeedGivesAWrongByteAWrongCompletionOrAHang) {
    const char* const chosen = std::getenv("PVROCE_SEEDS");
    const auto range = split(chosen != nullptr ? chosen : "0,200", ',');
    const u64 first = parse_number<u64>(range.at(0)).value();
    for (u64 seed = first; seed < first + parse_number<u64>(range.at(1)).value(); ++seed) {
        simulate(seed);
        ASSERT_FALSE(HasFailure()) << "To replay: PVROCE_SEEDS=" << seed << ",1";
    }
}

}  // namespace pvroce::test
