// The client library's own code for the library path, around one simulated program. Between a check and its copy the
// program can be stopped, while the daemon runs on.
#pragma once

#include <random>

#include "client/direct/paired_qp.hpp"
#include "tests/support/program.hpp"

namespace pvroce::sim {

class Library final : client::direct::Host {
public:
    Library(test::SteppedCores& cores, test::Program& program, u64 seed)
        : cores_{cores}, program_{program}, luck_{seed} {}

    // Asks for the QP's pair, and does nothing if it has one or is refused.
    void pair(harness::DriverQp& qp, Qpn peer, harness::DriverCq& send_cq, harness::DriverCq& recv_cq,
              harness::DriverSrq* srq);

    // With `inline_data`, it takes the place of the SGEs.
    void post(harness::DriverQp& qp, abi::SendWqe wqe, std::span<const abi::Sge> sges,
              std::optional<ConstBytes> inline_data);
    void post_receive(harness::DriverQp& qp, harness::DriverSrq* srq, u64 id, std::span<const abi::Sge> sges);
    std::optional<abi::Cqe> poll(harness::DriverCq& cq);
    void arm(harness::DriverCq& cq, bool solicited_only);

    // What happens while the program is stopped. Without it, the program never is.
    std::function<void()> while_stopped;
    // If this is set, the program is stopped at its next chance, and it runs then.
    std::function<void()> at_next_stop;
    u64 stops = 0;
    u64 completions = 0;

private:
    struct Queues {
        client::WorkRing sq;
        client::WorkRing rq;
        std::shared_ptr<client::direct::PairedQp> paired;
    };

    void ring_doorbell(u32 qp_handle) override;
    bool can_touch(const abi::direct::Memory& memory, u64 address, u64 length, bool writes) override;
    std::shared_ptr<u8> map_shared_part(pid_t peer, const abi::direct::Memory& memory) override;
    ssize_t transfer(pid_t peer, bool writes, std::span<const iovec> local, std::span<const iovec> remote) override;
    Time now() override { return clock_ += std::chrono::microseconds{1 << luck_() % 8}; }

    void maybe_stop();
    client::direct::CompletionQueue& queue_of(harness::DriverCq& cq);
    client::WorkRing& receives_of(harness::DriverQp& qp, harness::DriverSrq* srq);

    test::SteppedCores& cores_;
    test::Program& program_;
    std::mt19937_64 luck_;
    Time clock_;
    client::direct::MappedTables tables_;
    // All by handle.
    std::map<u32, client::direct::CompletionQueue> cqs_;
    std::map<u32, client::WorkRing> srqs_;
    std::map<u32, Queues> qps_;
};

}  // namespace pvroce::sim
