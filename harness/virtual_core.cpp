#include "harness/virtual_core.hpp"

namespace pvroce::harness {

void VirtualCore::run_on(u32 /*core*/, const std::function<void()>& work) {
    work();
    engine.environment.completions.publish();
}

void VirtualCore::begin_turn() {
    engine.begin_turn(now);
    for (rm::Context* const client : clients_) {
        while (client->scan(0).step(now)) continue;
        if (client->doorbells(0).rung()) client->answer_doorbells(0);
    }
}

std::span<const roce::TxBatch::Frame> VirtualCore::transmit() {
    if (frames_[0] == nullptr)
        std::ranges::transform(buffers_, frames_.begin(), [](auto& buffer) { return buffer.data(); });
    tx_batch_.reset(frames_);
    engine.transmit(tx_batch_);
    return tx_batch_.frames();
}

void VirtualCore::receive(ConstBytes frame) {
    const Mac mac = wire::destination_mac(frame.data());
    const roce::Adapter* const adapter = adapters[mac.bytes.back()];
    if (adapter == nullptr || adapter->device.mac != mac) return;
    if (roce::QueuePair* const qp = adapter->find(wire::peek_dest_qp(frame).value_or(Qpn{})))
        engine.receive(*qp, frame);
}

VirtualNode::VirtualNode(VirtualCore& core, u8 number, u64 ram, bool mapped_doorbells)
    : device{fmt::format("node{}", number), {{2, 0, 0, 0, 0, number}}, wire::largest_path_mtu},
      adapter{device, core, core.engines},
      driver{{{device, adapter, core}, core.claims, number, wire::no_vlan, {}, mapped_doorbells}, ram},
      number_{number} {
    core.adapters[number] = &adapter;
    start();
}

void VirtualNode::start() {
    driver.boot();
    for (u32 index = 0; const char* const prefix : {"192.0.2.", "2001:db8::", "fe80::"})
        driver.bind(index++, Gid::parse(prefix + std::to_string(number_)).value());
}

}  // namespace pvroce::harness
