#include "apps/pvroce-bench/incast.hpp"

#include "harness/virtual_network.hpp"

namespace pvroce::apps {
namespace {

constexpr u32 message_size = 65'536;
constexpr u32 messages_each = 256;
constexpr u32 requests_outstanding = 16;
constexpr u32 frame_overhead =
    wire::ethernet_size + wire::ipv4_size + wire::udp_size + wire::bth_size + wire::icrc_size;
constexpr u32 bytes_on_link = message_size + message_size / wire::largest_path_mtu * frame_overhead;

class Sender {
public:
    Sender(harness::VirtualNetwork& network, u8 number, harness::VirtualNode& sink, const harness::DriverCq& sink_cq)
        : node{network, number, u64{4} << 20},
          cq_{node.driver.make_cq(2 * requests_outstanding)},
          qp_{node.driver.make_qp(cq_, cq_, {.depth = requests_outstanding})},
          buffer_{node.driver.make_buffer(message_size)} {
        const harness::DriverQp peer = sink.driver.make_qp(sink_cq, sink_cq, {.depth = 1});
        sink.driver.bring_up(peer, harness::attributes_towards(node.device.mac, node.address(0), qp_.number));
        abi::QpAttributes attributes = harness::attributes_towards(sink.device.mac, sink.address(0), peer.number);
        // perftest's 67 ms.
        attributes.timeout = 14;
        node.driver.bring_up(qp_, attributes);
    }

    void top_up(const harness::Buffer& target) {
        while (const auto entry = cq_.poll()) {
            failed = failed || entry->status != PVRDMA_WC_SUCCESS;
            completed += failed ? 0 : 1;
        }
        if (failed || posted_ - completed == requests_outstanding) return;
        abi::SendWqe wqe{.opcode = PVRDMA_WR_RDMA_WRITE, .send_flags = abi::send_flag::signaled};
        wqe.wr.rdma = {target.address(), raw(target.key), {}};
        const abi::Sge source = buffer_.sge(0, message_size);
        for (; posted_ - completed < requests_outstanding; ++posted_) harness::enqueue(qp_.sq, wqe, {&source, 1});
        node.driver.ring_send(qp_);
    }

    harness::VirtualNode node;
    u32 completed = 0;
    bool failed = false;

private:
    harness::DriverCq cq_;
    harness::DriverQp qp_;
    harness::Buffer buffer_;
    u32 posted_ = 0;
};

}  // namespace

IncastOutcome simulate_incast(u32 senders, double gigabits) {
    const double rate = gigabits / 8;
    harness::VirtualNetwork network;
    network.faults.emplace_back(diag::FaultSpec{.rate = rate, .kind = wire::Kind::write});
    network.faults.emplace_back(diag::FaultSpec{.delay = std::chrono::microseconds{5}});
    harness::VirtualNode sink{network, 1, u64{16} << 20};
    const harness::DriverCq sink_cq = sink.driver.make_cq(1);
    const harness::Buffer target = sink.driver.make_buffer(message_size);
    std::deque<Sender> all;
    for (u32 number = 0; number < senders; ++number) all.emplace_back(network, 2 + number, sink, sink_cq);

    const Duration message_time{static_cast<Duration::rep>(bytes_on_link / rate)};
    for (u32 step = 0; step < senders * messages_each; ++step) {
        for (Sender& sender : all) sender.top_up(target);
        network.pass(message_time);
    }

    IncastOutcome outcome{};
    double sum = 0;
    double squares = 0;
    for (Sender& sender : all) {
        sender.top_up(target);
        sum += sender.completed;
        squares += static_cast<double>(sender.completed) * sender.completed;
        outcome.failed_qps += sender.failed ? 1 : 0;
        outcome.retransmissions += sender.node.device.counters.total(&diag::Traffic::retransmissions);
        outcome.cnps += sender.node.device.counters.total(&diag::Traffic::cnps_received);
    }
    outcome.busy = sum / (senders * messages_each);
    outcome.fairness = sum * sum / (senders * squares);
    return outcome;
}

}  // namespace pvroce::apps
