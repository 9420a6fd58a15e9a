#include "pmd/data_plane.hpp"

#include <rte_errno.h>
#include <sys/epoll.h>

#include "pmd/poll_core.hpp"

namespace pvroce::pmd {
namespace {

constexpr unsigned pool_cache_size = 64;
// A full inbox, the outbox, the frames that wait to be handed over, and the cache at its fullest.
constexpr unsigned buffers_per_core = PollCore::inbox_size + 2 * roce::Outbox::capacity + 2 * pool_cache_size;
constexpr u16 buffer_size = RTE_PKTMBUF_HEADROOM + wire::largest_frame;

class DpdkDataPlane final : public DataPlane {
public:
    DpdkDataPlane() = default;
    DpdkDataPlane(const DpdkDataPlane&) = delete;
    DpdkDataPlane& operator=(const DpdkDataPlane&) = delete;
    ~DpdkDataPlane() override {
        for (const auto& core : fabric_.cores) core->stop();
        rte_mempool_free(fabric_.pool);
    }

    Result<> launch(const std::vector<Pinning>& pinnings, Idle idle) {
        static std::atomic<unsigned> pools_made{0};
        const auto count = static_cast<u32>(pinnings.size());
        fabric_.pool = rte_pktmbuf_pool_create(fmt::format("frames{}", pools_made++).c_str(), count * buffers_per_core,
                                               pool_cache_size, 0, buffer_size, SOCKET_ID_ANY);
        if (fabric_.pool == nullptr) {
            return fail(Cause::system_error, "DPDK has no memory for packet buffers ({}): give it more with -m",
                        rte_strerror(rte_errno));
        }
        PVROCE_LET(rcu_memory, Mapping::zeros(rte_rcu_qsbr_get_memsize(count)));
        rcu_memory_ = std::move(rcu_memory);
        fabric_.rcu = reinterpret_cast<rte_rcu_qsbr*>(rcu_memory_.data());
        rte_rcu_qsbr_init(fabric_.rcu, count);
        fabric_.roce_switch = &switch_;
        PVROCE_LET(incident_fd, make_eventfd());
        incident_fd_ = std::move(incident_fd);

        for (u32 id = 0; id < count; ++id) {
            PVROCE_LET(epoll, Fd::adopt(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"));
            PVROCE_LET(wakeup, make_eventfd());
            fabric_.cores.push_back(std::make_unique<PollCore>(fabric_, id, std::move(epoll), std::move(wakeup)));
            engines_.push_back(&fabric_.cores.back()->engine());
        }
        for (u32 id = 0; id < count; ++id) fabric_.cores[id]->start(pinnings[id], idle);
        return {};
    }

    [[nodiscard]] u32 count() const override { return static_cast<u32>(fabric_.cores.size()); }
    void run_on(u32 core, const std::function<void()>& work) override { fabric_.cores[core]->call(work); }
    void wake(u32 core) override { fabric_.cores[core]->wake(); }

    // rte_rcu_qsbr_synchronize() spins, and may do so on the CPU that a poll core is waiting for.
    void synchronize() override {
        constexpr int quick_looks = 50;
        // Pairs with the fence in rte_rcu_qsbr_thread_online().
        std::atomic_thread_fence(std::memory_order_seq_cst);
        const u64 token = rte_rcu_qsbr_start(fabric_.rcu);
        for (int looks = 0; rte_rcu_qsbr_check(fabric_.rcu, token, false) == 0; ++looks) {
            if (looks >= quick_looks) std::this_thread::sleep_for(std::chrono::microseconds{10});
        }
    }

    void watch(rm::Client& client) override {
        for (const auto& core : fabric_.cores) core->call([&] { core->watch(client); });
    }

    void unwatch(rm::Client& client) override {
        for (const auto& core : fabric_.cores) core->call([&] { core->unwatch(client); });
    }

    // Incidents that find the ring full are only counted.
    void report(const rm::Incident& incident) override {
        if (incidents_.push({&incident, 1}) != 0 && !incidents_announced_.exchange(true))
            eventfd_write(incident_fd_.get(), 1);
    }

    [[nodiscard]] int incident_fd() const override { return incident_fd_.get(); }

    std::vector<rm::Incident> take_incidents() override {
        eventfd_t ignored = 0;
        eventfd_read(incident_fd_.get(), &ignored);
        incidents_announced_ = false;
        std::vector<rm::Incident> taken(incident_capacity);
        taken.resize(incidents_.pop(taken));
        return taken;
    }

    [[nodiscard]] std::span<roce::Engine* const> engines() const override { return engines_; }

    void plug(roce::Adapter& adapter, bool isolated) override {
        const auto old = switch_.add(adapter, isolated);
        synchronize();
    }

    void unplug(const roce::Adapter& adapter) override {
        const auto old = switch_.remove(adapter);
        synchronize();
    }

private:
    static constexpr unsigned incident_capacity = 256;

    Switch switch_;
    Mapping rcu_memory_;
    Fabric fabric_;
    std::vector<roce::Engine*> engines_;
    Ring<rm::Incident> incidents_{incident_capacity};
    Fd incident_fd_;
    std::atomic<bool> incidents_announced_{false};
};

}  // namespace

Result<std::unique_ptr<DataPlane>> DataPlane::start(const std::vector<Pinning>& cores, Idle idle) {
    auto plane = std::make_unique<DpdkDataPlane>();
    PVROCE_TRY(plane->launch(cores, idle));
    return plane;
}

}  // namespace pvroce::pmd
