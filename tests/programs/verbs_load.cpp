// Loads a device in ways that perftest does not. Each prints one number.
//   verbs-load stream SIZE SECONDS GID_INDEX PORT [SERVER]   checked messages a second, each written and read back
//   verbs-load qps|mrs COUNT                                 seconds to make and destroy them; QPs are connected too
//   verbs-load register BYTES                                seconds to register and deregister them
//   verbs-load hold COUNT                                    that count, once so many connected QPs lie idle
#include <functional>
#include <iostream>

#include "tests/programs/channel.hpp"

namespace {

using namespace verbs;

double seconds_for(const std::function<void()>& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

class Load {
public:
    explicit Load(int gid_index) : gid_index_{gid_index} {
        require(
            ibv_query_gid(context_.get(), 1, gid_index, &gid_) == 0 && ibv_query_port(context_.get(), 1, &port_) == 0,
            "cannot query the port");
    }

    [[nodiscard]] std::vector<Owned<ibv_qp>> connected_qps(size_t count) const {
        std::vector<Owned<ibv_qp>> qps;
        while (qps.size() < count) {
            ibv_qp* const qp = qps.emplace_back(make_qp(1)).get();
            bring_up(qp, address(gid_, gid_index_), qp->qp_num);
        }
        return qps;
    }

    [[nodiscard]] std::vector<Owned<ibv_mr>> mrs(std::span<uint8_t> memory, size_t count) const {
        std::vector<Owned<ibv_mr>> all;
        const size_t size = memory.size() / count;
        while (all.size() < count)
            all.push_back(own(ibv_reg_mr(pd_.get(), &memory[all.size() * size], size, all_access), ibv_dereg_mr));
        return all;
    }

    [[nodiscard]] double stream(const Channel& channel, bool is_client, size_t size, double seconds) const {
        const size_t words = (size + 7) / 8;
        // The first half is sent, and the second is where it comes back to.
        std::vector<uint64_t> memory(2 * depth * words);
        const auto mr = own(ibv_reg_mr(pd_.get(), memory.data(), 8 * memory.size(), all_access), ibv_dereg_mr);
        const auto qp = make_qp(2 * depth);
        const Identity peer = channel.trade(
            Identity{gid_, reinterpret_cast<uintptr_t>(mr->addr), mr->rkey, qp->qp_num, port_.active_mtu});
        bring_up(qp.get(), address(peer.gid, gid_index_), peer.qpn, std::min(peer.mtu, port_.active_mtu), 20);
        channel.meet();
        uint64_t posted = 0;
        uint64_t checked = 0;
        const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>{seconds};
        const double elapsed = seconds_for([&] {
            for (bool posting = is_client; posting || checked != posted;
                 posting = posting && std::chrono::steady_clock::now() < end) {
                for (; posting && posted - checked < depth; ++posted) {
                    const size_t slot = posted % depth * words;
                    for (size_t i = 0; i < words; ++i) memory[slot + i] = (posted + 1) * 0x9e3779b97f4a7c15 + i;
                    ibv_send_wr write = request(IBV_WR_RDMA_WRITE, peer.address + 8 * slot, peer.rkey);
                    write.send_flags = 0;
                    post(qp.get(), write, {sge(*mr, 8 * slot, size)});
                    post(qp.get(), request(IBV_WR_RDMA_READ, peer.address + 8 * slot, peer.rkey),
                         {sge(*mr, 8 * (depth * words + slot), size)});
                }
                const ibv_wc_status status = await(cq_.get()).status;
                if (status != IBV_WC_SUCCESS) throw std::runtime_error{ibv_wc_status_str(status)};
                const size_t slot = checked++ % depth * words;
                if (std::memcmp(&memory[slot], &memory[depth * words + slot], size) != 0)
                    throw std::runtime_error{"a wrong byte"};
            }
        });
        channel.meet();
        return static_cast<double>(checked) / elapsed;
    }

private:
    static constexpr uint32_t depth = 16;

    [[nodiscard]] Owned<ibv_qp> make_qp(uint32_t requests) const {
        ibv_qp_init_attr shape{nullptr, cq_.get(), cq_.get(), nullptr, {requests, 1, 1, 1, 0}, IBV_QPT_RC, 0};
        return own(ibv_create_qp(pd_.get(), &shape), ibv_destroy_qp);
    }

    Owned<ibv_context> context_ = open_first_device();
    Owned<ibv_pd> pd_ = own(ibv_alloc_pd(context_.get()), ibv_dealloc_pd);
    Owned<ibv_cq> cq_ = own(ibv_create_cq(context_.get(), 4 * depth, nullptr, nullptr, 0), ibv_destroy_cq);
    int gid_index_;
    ibv_gid gid_{};
    ibv_port_attr port_{};
};

double run(const std::vector<std::string>& words) {
    require(words.size() >= 2, "the first lines of verbs_load.cpp give the arguments");
    const std::string& mode = words[0];
    const size_t number = std::stoul(words[1]);
    if (mode == "stream") {
        const bool is_client = words.size() > 5;
        const Load load{std::stoi(words.at(3))};
        return load.stream({is_client ? words[5].c_str() : nullptr, words.at(4).c_str()}, is_client, number,
                           std::stod(words[2]));
    }
    const Load load{0};
    if (mode == "qps") return seconds_for([&] { (void)load.connected_qps(number); });
    if (mode == "hold") {
        const auto qps = load.connected_qps(number);
        std::cout << number << '\n' << std::flush;
        pause();
    }
    require(mode == "mrs" || mode == "register", "the mode is unknown");
    Data memory(mode == "mrs" ? number * 4096 : number, 1);
    return seconds_for([&] { (void)load.mrs(memory, mode == "mrs" ? number : 1); });
}

}  // namespace

int main(int count, char** arguments) {
    try {
        std::cout << run({arguments + 1, arguments + count}) << '\n';
        return 0;
    } catch (const std::exception& error) {
        std::cerr << "verbs-load: " << error.what() << '\n';
        return 1;
    }
}
