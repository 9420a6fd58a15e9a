#include "apps/pvroce-bench/simulated_link.hpp"

#include <cmath>

#include "harness/virtual_network.hpp"

namespace pvroce::apps {
namespace {

constexpr u32 message_size = 65'536;
constexpr u32 messages_each = 256;
constexpr u32 frame_overhead =
    wire::ethernet_size + wire::ipv4_size + wire::udp_size + wire::bth_size + wire::icrc_size;
constexpr u32 bytes_on_link = message_size + message_size / wire::largest_path_mtu * frame_overhead;

struct Stream {
    u32 outstanding = 16;
    u32 mtu = wire::largest_path_mtu;
    u32 opcode = PVRDMA_WR_RDMA_WRITE;
};

class Sender {
public:
    Sender(harness::VirtualNetwork& network, u8 number, harness::VirtualNode& sink, const harness::DriverCq& sink_cq,
           Stream stream = {})
        : node{network, number, u64{4} << 20},
          stream_{stream},
          cq_{node.driver.make_cq(2 * stream.outstanding)},
          qp_{node.driver.make_qp(cq_, cq_, {.depth = stream.outstanding})},
          buffer_{node.driver.make_buffer(message_size)} {
        const harness::DriverQp peer = sink.driver.make_qp(sink_cq, sink_cq, {.depth = 1});
        abi::QpAttributes back = harness::attributes_towards(node.device.mac, node.address(0), qp_.number);
        abi::QpAttributes attributes = harness::attributes_towards(sink.device.mac, sink.address(0), peer.number);
        // perftest's 67 ms.
        attributes.timeout = 14;
        attributes.path_mtu = back.path_mtu = abi::mtu_code(stream.mtu);
        attributes.max_rd_atomic = back.max_dest_rd_atomic = abi::limits::outstanding_reads;
        sink.driver.bring_up(peer, back);
        node.driver.bring_up(qp_, attributes);
    }

    void top_up(const harness::Buffer& target) {
        while (const auto entry = cq_.poll()) {
            failed = failed || entry->status != PVRDMA_WC_SUCCESS;
            completed += failed ? 0 : 1;
        }
        if (failed || posted_ - completed == stream_.outstanding) return;
        abi::SendWqe wqe{.opcode = stream_.opcode, .send_flags = abi::send_flag::signaled};
        wqe.wr.rdma = {target.address(), raw(target.key), {}};
        const abi::Sge source = buffer_.sge(0, message_size);
        for (; posted_ - completed < stream_.outstanding; ++posted_) harness::enqueue(qp_.sq, wqe, {&source, 1});
        node.driver.ring_send(qp_);
    }

    harness::VirtualNode node;
    u32 completed = 0;
    bool failed = false;

private:
    Stream stream_;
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

LongLinkOutcome simulate_long_link(const LongLink& link) {
    constexpr u32 messages = 8192;
    // As in perftest.
    constexpr u32 outstanding = 128;
    const bool reads = link.verb == harness::Verb::read;
    const double rate = link.gigabits / 8;
    harness::VirtualNetwork network;
    network.faults.emplace_back(
        diag::FaultSpec{.rate = rate, .kind = reads ? wire::Kind::read_response : wire::Kind::write});
    network.faults.emplace_back(diag::FaultSpec{.drop = link.loss, .delay = link.round_trip / 2, .seed = 1});
    harness::VirtualNode sink{network, 1, u64{16} << 20};
    const harness::Buffer target = sink.driver.make_buffer(message_size);
    const harness::DriverCq sink_cq = sink.driver.make_cq(1);
    Sender sender{
        network, 2, sink, sink_cq, {outstanding, link.mtu, reads ? PVRDMA_WR_RDMA_READ : PVRDMA_WR_RDMA_WRITE}};

    const Duration message_time{static_cast<Duration::rep>(std::ceil(message_size / rate))};
    for (u32 step = 0; step < messages; ++step) {
        sender.top_up(target);
        network.pass(message_time);
    }
    sender.top_up(target);
    return {static_cast<double>(sender.completed) / messages, sender.failed,
            sender.node.device.counters.total(&diag::Traffic::retransmissions)};
}

}  // namespace pvroce::apps
