#include "pmd/data_plane.hpp"

#include <sys/epoll.h>

#include "pmd/poll_core.hpp"

namespace pvroce::pmd {
namespace {

class DpdkDataPlane final : public DataPlane {
public:
    DpdkDataPlane() = default;
    DpdkDataPlane(const DpdkDataPlane&) = delete;
    DpdkDataPlane& operator=(const DpdkDataPlane&) = delete;
    ~DpdkDataPlane() override {
        for (const auto& core : cores_) core->stop();
    }

    Result<> launch(const std::vector<Pinning>& pinnings, Idle idle, const std::string& netdev) {
        const auto count = static_cast<u32>(pinnings.size());
        PVROCE_LET(rcu_memory, Mapping::zeros(rte_rcu_qsbr_get_memsize(count)));
        rcu_memory_ = std::move(rcu_memory);
        fabric_.rcu = reinterpret_cast<rte_rcu_qsbr*>(rcu_memory_.data());
        rte_rcu_qsbr_init(fabric_.rcu, count);
        PVROCE_LET(incident_fd, make_eventfd());
        incident_fd_ = std::move(incident_fd);
        PVROCE_TRY(open_uplink(count, netdev));
        // A full inbox, the outbox, the frames that wait to be handed over, and those that the uplink holds.
        const u32 buffers =
            Mailbox::size + 3 * roce::Outbox::capacity + (fabric_.port ? Port::queue_size + Port::descriptors : 0);
        PVROCE_LET(pool, make_pool(count * buffers, wire::buffer_size, count));
        fabric_.pool = std::move(pool);

        for (u32 id = 0; id < count; ++id) {
            PVROCE_LET(wakeup, make_eventfd());
            fabric_.mailboxes.emplace_back().wakeup = std::move(wakeup);
        }
        for (u32 id = 0; id < count; ++id) {
            PVROCE_LET(epoll, Fd::adopt(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"));
            cores_.push_back(std::make_unique<PollCore>(fabric_, id, std::move(epoll)));
            engines_.push_back(&cores_.back()->engine());
        }
        for (u32 id = 0; id < count; ++id) cores_[id]->start(pinnings[id], idle);
        return {};
    }

    [[nodiscard]] u32 count() const override { return static_cast<u32>(cores_.size()); }
    void run_on(u32 core, const std::function<void()>& work) override { cores_[core]->call(work); }
    void wake(u32 core) override { fabric_.mailboxes[core].wake(); }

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
        for (const auto& core : cores_) core->call([&] { core->watch(client); });
    }

    void unwatch(rm::Client& client) override {
        for (const auto& core : cores_) core->call([&] { core->unwatch(client); });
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

    Census census() override {
        Census census;
        for (const auto& core : cores_) core->call([&] { core->add_to(census); });
        return census;
    }

    [[nodiscard]] Duration busy_time(u32 core) const override { return cores_[core]->busy_time(); }

    Uplink* uplink() override { return fabric_.port.get(); }
    Instruments& instruments() override { return fabric_.instruments; }

    void fail_qps(FaultRule& rule) override {
        for (u32 core = 0; core < count(); ++core) {
            const auto strike = [&rule, core](roce::QueuePair& qp) {
                if (qp.core != core || qp.number == Qpn::gsi || !rule.covers(qp.client->party(qp.number))) return;
                if (qp.state() == abi::QpState::reset || qp.state() == abi::QpState::error) return;
                qp.fail({Cause::injected});
                ++rule.hits;
            };
            run_on(core, [&] {
                for (const Switch::Station& station : fabric_.roce_switch.stations())
                    station.adapter->qps().each(strike);
            });
        }
    }

    void plug(roce::Adapter& adapter) override {
        const auto old = fabric_.roce_switch.add(adapter);
        synchronize();
    }

    void unplug(const roce::Adapter& adapter) override {
        const auto old = fabric_.roce_switch.remove(adapter);
        synchronize();
    }

private:
    static constexpr unsigned incident_capacity = 256;

    Result<> open_uplink(u32 cores, const std::string& netdev) {
        PVROCE_LET(port, Port::open_dpdk(*this, cores));
        fabric_.port = std::move(port);
        if (netdev.empty()) return {};
        if (fabric_.port) {
            return fail(Cause::bad_argument, "the switch has one uplink: give either --netdev or the port {}",
                        fabric_.port->name);
        }
        PVROCE_LET(interface, Port::open_netdev(*this, cores, netdev));
        fabric_.port = std::move(interface);
        return {};
    }

    Mapping rcu_memory_;
    Fabric fabric_;
    std::vector<std::unique_ptr<PollCore>> cores_;
    std::vector<roce::Engine*> engines_;
    Ring<rm::Incident> incidents_{incident_capacity};
    Fd incident_fd_;
    std::atomic<bool> incidents_announced_{false};
};

}  // namespace

Result<std::unique_ptr<DataPlane>> DataPlane::start(const std::vector<Pinning>& cores, Idle idle,
                                                    const std::string& netdev) {
    auto plane = std::make_unique<DpdkDataPlane>();
    PVROCE_TRY(plane->launch(cores, idle, netdev));
    return plane;
}

}  // namespace pvroce::pmd
