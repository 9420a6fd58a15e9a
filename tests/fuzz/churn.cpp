// churn SECONDS: a checked transfer on two poll cores, beside guests that create, destroy, unmap and misbehave.
// It is meant to be built with ThreadSanitizer or AddressSanitizer.
#include <rte_mempool.h>

#include <random>
#include <thread>

#include "emu/base/log.hpp"
#include "emu/base/text.hpp"
#include "harness/workload.hpp"

namespace pvroce::churn {
namespace {

using namespace std::chrono_literals;

// DPDK's own pool is in a library that ThreadSanitizer cannot see into, so it would miss how buffers change hands.
struct VisiblePool {
    static VisiblePool& of(const rte_mempool* pool) { return *static_cast<VisiblePool*>(pool->pool_data); }

    static void install() {
        const rte_mempool_ops operations{
            "visible",
            [](rte_mempool* pool) { return pool->pool_data = new VisiblePool, 0; },
            [](rte_mempool* pool) { delete &of(pool); },
            [](rte_mempool* pool, void* const* objects, unsigned count) {
                const std::lock_guard lock{of(pool).mutex};
                of(pool).free.insert(of(pool).free.end(), objects, objects + count);
                return 0;
            },
            [](rte_mempool* pool, void** objects, unsigned count) {
                const std::lock_guard lock{of(pool).mutex};
                std::vector<void*>& free = of(pool).free;
                if (free.size() < count) return -ENOBUFS;
                std::copy(free.end() - count, free.end(), objects);
                free.resize(free.size() - count);
                return 0;
            },
            [](const rte_mempool* pool) { return static_cast<unsigned>(of(pool).free.size()); }};
        rte_mempool_register_ops(&operations);
    }

    std::mutex mutex;
    std::vector<void*> free;
};

// A guest whose QPs talk to each other, from CQs that may be on different cores.
class RestlessGuest {
public:
    static constexpr u64 ram = 8 << 20;
    static constexpr rm::Quota quota{.qps = 12, .cqs = 12, .mrs = 12, .memory = 1 << 20};

    RestlessGuest(pmd::DataPlane& plane, u64 seed)
        : random_{seed},
          device_{plane, "restless", {{2, 0, 0, 0, 1, 1}}, wire::largest_path_mtu},
          driver_{{device_.device_context(), claims_, 0, wire::no_vlan, quota, seed % 2 == 0}, ram} {
        driver_.boot();
        driver_.bind(0, address_);
        for (u32 count = 0; count < 4; ++count) cqs_.push_back(driver_.make_cq(1024));
        for (u32 count = 0; count < 4; ++count) qps_.push_back(driver_.make_qp(cqs_[count], cqs_[count], {}));
        for (u32 count = 0; count < 4; ++count) driver_.bring_up(qps_[count], towards(qps_[count ^ 1]));
        fast_key_ = driver_.command(abi::CreateMr{0, 0, {}, driver_.pd, 0, abi::CreateMr::fast_registration, 16}).lkey;
        fast_pages_ = driver_.allocate(16 * page_size);
        pages_ = driver_.directory_of(fast_pages_);
        source_ = driver_.make_buffer(1 << 16);
        target_ = driver_.make_buffer(1 << 16);
    }

    // Each step follows fresh traffic.
    void come_and_go() {
        keep_busy(target_);
        // It joins two groups, so one of them moves.
        const harness::DriverQp bridge = driver_.make_qp(cqs_[0], cqs_[1], {});
        driver_.allocate_from_second_region();
        const harness::Buffer doomed = driver_.make_buffer(1 << 16);
        const harness::DriverCq lost_cq = driver_.make_cq(64);
        driver_.make_qp(lost_cq, cqs_[2], {});
        keep_busy(target_);
        driver_.command(abi::DestroyQp{bridge.handle});
        keep_busy(doomed);
        if (random_() % 2 == 0) driver_.command(abi::DestroyMr{doomed.handle});
        driver_.device.unmap_ram(GuestAddress{ram});
        keep_busy(target_);
        driver_.command(abi::DestroyQp{qps_[random_() % 4].handle});
    }

    // Rewrites requests and page lists while the device reads them, and floods it with doorbells and commands.
    void misbehave() {
        const std::jthread scribbler{[this, seed = random_()](const std::stop_token& token) {
            u8* const page_list = driver_.at(load<GuestAddress>(driver_.at(pages_)));
            for (std::mt19937_64 random{seed}; !token.stop_requested(); std::this_thread::yield()) {
                scribble(qps_[0].sq.slot(0), random, random() % 16 << (random() % 2 * 12));
                // Data that landed in its rings would be a race of the guest's own making, yet be reported as ours.
                scribble(page_list, random, raw(fast_pages_.start) + random() % 16 * page_size);
            }
        }};
        for (u32 round = 0; round < 16; ++round) {
            abi::SendWqe registration{.opcode = PVRDMA_WR_FAST_REG_MR};
            registration.wr.fast_reg = {0, raw(pages_), 12, 16, 1 << 16, harness::all_access, raw(fast_key_)};
            post(qps_[0], registration, source_.sge(0, 0));
            post(qps_[0], {.opcode = PVRDMA_WR_RDMA_READ, .wr = {.rdma = {source_.address(), raw(source_.key)}}},
                 {0, 1 << 16, raw(fast_key_)});
            for (u32 count = 0; count < 500; ++count)
                driver_.device.write_doorbell(random_() % 4 * 4, random_() << 29 | random_() % 8);
            (void)driver_.try_command(abi::CreateCq{pages_, 0, 4, 2});
            (void)driver_.try_command(abi::CreateMr{0, 0, {}, driver_.pd, 0, abi::CreateMr::fast_registration, 128});
        }
        const diag::Counters& counters = device_.device().counters;
        if (counters.cqs > quota.cqs - 1 || counters.mrs != quota.mrs - 1)
            throw std::runtime_error{"a guest's limit did not hold"};
    }

private:
    // The race is the point.
    __attribute__((no_sanitize("thread"))) static void scribble(u8* page, std::mt19937_64& random, u64 plausible) {
        reinterpret_cast<volatile u32*>(page)[random() % 256] = random() % 2 == 0 ? random() : plausible;
    }

    abi::QpAttributes towards(const harness::DriverQp& peer) {
        return harness::attributes_towards(device_.device().mac, address_, peer.number);
    }

    void post(harness::DriverQp& qp, const abi::SendWqe& wqe, const abi::Sge& sge) {
        if (!qp.sq.has_room()) return;
        harness::enqueue(qp.sq, wqe, {&sge, 1});
        driver_.ring_send(qp);
    }

    // Each QP has a part of the target to itself.
    void keep_busy(const harness::Buffer& target) {
        constexpr u32 size = 1 << 14;
        for (u32 count = 0; count < 32; ++count) {
            post(qps_[count % 4],
                 {.opcode = PVRDMA_WR_RDMA_WRITE,
                  .send_flags = abi::send_flag::signaled,
                  .wr = {.rdma = {target.address(count % 4 * size), raw(target.key)}}},
                 source_.sge(0, size));
        }
    }

    const Gid address_ = Gid::parse("198.51.100.1").value();
    std::mt19937_64 random_;
    rm::GidClaims claims_;
    daemon::ServedDevice device_;
    harness::GuestDriver driver_;
    std::vector<harness::DriverCq> cqs_;
    std::vector<harness::DriverQp> qps_;
    Key fast_key_{};
    harness::Pages fast_pages_{};
    GuestAddress pages_{};
    harness::Buffer source_{};
    harness::Buffer target_{};
};

void run(std::chrono::seconds duration) {
    log::set_level(log::Level::error);
    VisiblePool::install();
    pmd::start_eal({"--no-huge", "--no-shconf", "--no-telemetry", "--mbuf-pool-ops-name=visible"}).value();
    const auto plane = pmd::DataPlane::start({std::nullopt, std::nullopt}, pmd::Idle::sleep).value();
    plane->keeps_peers_together = false;
    harness::Workload bystander{*plane, {.size = 10'000, .qps = 2, .depth = 4, .checked = true}};
    std::atomic<u64> guests{0};
    const std::jthread restless{[&](const std::stop_token& token) {
        for (u64 seed = 0; !token.stop_requested(); guests = ++seed) {
            plane->keeps_peers_together = seed % 3 == 0;
            RestlessGuest guest{*plane, seed};
            seed % 4 < 2 ? guest.come_and_go() : guest.misbehave();
        }
    }};
    // It throws at a wrong byte, a failed request or a stall.
    constexpr u64 fewest_guests = 20;
    double rate = bystander.run(duration);
    while (guests < fewest_guests) rate = bystander.run(1s);
    fmt::print("{} guests came and went beside {:.0f} checked messages a second\n", guests.load(), rate);
}

}  // namespace
}  // namespace pvroce::churn

// NOLINTNEXTLINE(bugprone-exception-escape): any exception is a failure, and ends the program.
int main(int count, char** arguments) {
    pvroce::churn::run(std::chrono::seconds{pvroce::parse_number<int>(count == 2 ? arguments[1] : "").value()});
}
