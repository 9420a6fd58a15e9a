// Loads a device from pairs of processes that it starts itself. Each prints one number.
//   pair-load writes THREADS SIZE SECONDS   WRITEs a second, from threads that each have a QP, a CQ and an MR
//   pair-load idle PAIRS QPS                the QPs in all, once each process has so many connected to its partner's
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <functional>
#include <future>
#include <iostream>

#include "tests/programs/channel.hpp"

namespace pair_load {
namespace {

using namespace verbs;

constexpr uint32_t depth = 64;

struct Device {
    Device() { require(ibv_query_gid(context.get(), 1, 0, &gid) == 0, "there is no GID"); }

    [[nodiscard]] Owned<ibv_cq> make_cq() const {
        return own(ibv_create_cq(context.get(), depth, nullptr, nullptr, 0), ibv_destroy_cq);
    }

    [[nodiscard]] Owned<ibv_qp> connected_qp(const Channel& channel, ibv_cq* cq, uint32_t requests) const {
        ibv_qp_init_attr shape{nullptr, cq, cq, nullptr, {requests, 1, 1, 1, 0}, IBV_QPT_RC, 0};
        auto qp = own(ibv_create_qp(pd.get(), &shape), ibv_destroy_qp);
        bring_up(qp.get(), address(gid, 0), channel.trade(qp->qp_num), IBV_MTU_4096, 20);
        return qp;
    }

    Owned<ibv_context> context = open_first_device();
    Owned<ibv_pd> pd = own(ibv_alloc_pd(context.get()), ibv_dealloc_pd);
    ibv_gid gid{};
};

// A child that fails takes this process with it, which would otherwise wait for ever.
void start_child(const std::function<void()>& work) {
    const pid_t child = fork();
    require(child >= 0, "fork failed");
    if (child != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
        work();
    } catch (const std::exception& error) {
        std::cerr << "pair-load: " << error.what() << '\n';
        kill(getppid(), SIGTERM);
    }
    _exit(0);
}

class Lane {
public:
    Lane(const Device& device, const Channel& channel, size_t size)
        : size_{size},
          memory_{static_cast<uint8_t*>(std::aligned_alloc(4096, (size + 4095) / 4096 * 4096)), std::free},
          mr_{own(ibv_reg_mr(device.pd.get(), memory_.get(), size, all_access), ibv_dereg_mr)},
          cq_{device.make_cq()},
          qp_{device.connected_qp(channel, cq_.get(), depth)},
          peer_{channel.trade(Identity{{}, reinterpret_cast<uintptr_t>(mr_->addr), mr_->rkey, 0, {}})} {}

    [[nodiscard]] std::span<uint8_t> memory() const { return {memory_.get(), size_}; }

    // Gives the number of WRITEs, all of which have completed.
    [[nodiscard]] uint64_t write_until(std::chrono::steady_clock::time_point end) const {
        constexpr uint32_t signal_interval = 16;
        ibv_sge whole = sge(*mr_, 0, size_);
        ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, peer_.address, peer_.rkey);
        wr.sg_list = &whole;
        wr.num_sge = 1;
        uint64_t posted = 0;
        uint64_t completed = 0;
        for (bool posting = true; posting || completed < posted; posting = std::chrono::steady_clock::now() < end) {
            while (posting && posted - completed < depth) {
                wr.send_flags = ++posted % signal_interval == 0 ? IBV_SEND_SIGNALED : 0;
                ibv_send_wr* bad = nullptr;
                if (ibv_post_send(qp_.get(), &wr, &bad) != 0) throw std::runtime_error{"ibv_post_send failed"};
            }
            const ibv_wc_status status = await(cq_.get()).status;
            if (status != IBV_WC_SUCCESS) throw std::runtime_error{ibv_wc_status_str(status)};
            completed += signal_interval;
        }
        return completed;
    }

private:
    size_t size_;
    std::unique_ptr<uint8_t, void (*)(void*)> memory_;
    Owned<ibv_mr> mr_;
    Owned<ibv_cq> cq_;
    Owned<ibv_qp> qp_;
    Identity peer_;
};

double writes(uint32_t threads, size_t size, double seconds) {
    const ChannelPair channels;
    const auto make_lanes = [&](const Device& device, const Channel& channel) {
        std::deque<Lane> lanes;
        while (lanes.size() < threads) lanes.emplace_back(device, channel, size);
        return lanes;
    };
    start_child([&] {
        const Device device;
        const auto lanes = make_lanes(device, channels.end(1));
        channels.end(1).meet();
        for (uint32_t i = 0; i < threads; ++i)
            require(std::ranges::equal(lanes[i].memory(), pattern(size, i)), "a wrong byte");
        channels.end(1).meet();
    });
    const Device device;
    const auto lanes = make_lanes(device, channels.end(0));
    for (uint32_t i = 0; i < threads; ++i) std::ranges::copy(pattern(size, i), lanes[i].memory().begin());
    const auto start = std::chrono::steady_clock::now();
    const auto end = start + std::chrono::microseconds{static_cast<int64_t>(seconds * 1e6)};
    std::deque<std::future<uint64_t>> counts;
    for (const Lane& lane : lanes) counts.push_back(std::async(std::launch::async, &Lane::write_until, &lane, end));
    uint64_t total = 0;
    for (auto& count : counts) total += count.get();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    // The target checks its memory between these two.
    channels.end(0).meet();
    channels.end(0).meet();
    return static_cast<double>(total) / elapsed.count();
}

[[noreturn]] void lie_idle(size_t pairs, size_t qps_each) {
    for (size_t pair = 0; pair < pairs; ++pair) {
        const ChannelPair channels;
        const ChannelPair ready;
        for (const uint32_t side : {0U, 1U}) {
            start_child([&] {
                const Device device;
                const auto cq = device.make_cq();
                std::vector<Owned<ibv_qp>> qps;
                while (qps.size() < qps_each) qps.push_back(device.connected_qp(channels.end(side), cq.get(), 1));
                channels.end(side).meet();
                if (side == 0) ready.end(1).meet();
                for (;;) pause();
            });
        }
        ready.end(0).meet();
    }
    std::cout << 2 * pairs * qps_each << '\n' << std::flush;
    for (;;) pause();
}

double load(const std::vector<std::string>& words) {
    if (words.size() == 3 && words[0] == "idle") lie_idle(std::stoul(words[1]), std::stoul(words[2]));
    require(words.size() == 4 && words[0] == "writes", "the first lines of pair_load.cpp give the arguments");
    return writes(std::stoul(words[1]), std::stoul(words[2]), std::stod(words[3]));
}

}  // namespace
}  // namespace pair_load

int main(int count, char** arguments) {
    try {
        std::cout << pair_load::load({arguments + 1, arguments + count}) << '\n';
        return 0;
    } catch (const std::exception& error) {
        std::cerr << "pair-load: " << error.what() << '\n';
        return 1;
    }
}
