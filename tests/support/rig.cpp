#include "tests/support/rig.hpp"

namespace pvroce::test {

Gid gid(const std::string& text) { return Gid::parse(text).value(); }

Data pattern(std::size_t size, u32 seed) {
    Data data(size);
    u32 state = seed * 2654435761U + 1;
    for (u8& byte : data) byte = static_cast<u8>((state = state * 1664525 + 1013904223) >> 24);
    return data;
}

Operations operations(const std::vector<Frame>& frames) {
    Operations all;
    for (const Frame& frame : frames) all.push_back(frame.operation());
    return all;
}

Frame::Frame(ConstBytes frame) : bytes{copy_of(frame)} {
    wire::Packet packet;
    if (wire::parse(frame, packet) != Cause::none) throw std::logic_error{"the transport sent a bad frame"};
    headers = packet.headers;
    payload_size = static_cast<u32>(packet.payload.size());
}

Node::Node(Rig& rig, u8 number, bool mapped_doorbells) : VirtualNode{rig, number, u64{4} << 30, mapped_doorbells} {}

std::vector<abi::Event> Node::events() {
    std::vector<abi::Event> all;
    abi::DriverRing& ring = driver.async_ring;
    while (ring.has_entry()) all.push_back(abi::Event{load<abi::AsyncEntry>(ring.slot(ring.head++)).event});
    ring.publish_head();
    return all;
}

std::vector<u32> Node::notifications() {
    std::vector<u32> all;
    abi::DriverRing& ring = driver.notification_ring;
    while (ring.has_entry()) all.push_back(load<u32>(ring.slot(ring.head++)));
    ring.publish_head();
    return all;
}

abi::SendWqe request(u32 opcode, u64 wr_id, u32 flags) {
    abi::SendWqe wqe{};
    wqe.opcode = opcode;
    wqe.wr_id = wr_id;
    wqe.send_flags = flags;
    return wqe;
}

abi::SendWqe rdma(u32 opcode, u64 address, Key key, u64 wr_id) {
    abi::SendWqe wqe = request(opcode, wr_id);
    wqe.wr.rdma.remote_addr = address;
    wqe.wr.rdma.rkey = raw(key);
    return wqe;
}

abi::SendWqe atomic(u32 opcode, u64 address, Key key, u64 compare_add, u64 swap) {
    abi::SendWqe wqe = request(opcode);
    wqe.wr.atomic = {address, compare_add, swap, raw(key), 0};
    return wqe;
}

End::End(Node& owner, const QpShape& shape, u64 buffer_size)
    : node{owner},
      cq{node.driver.make_cq(4 * shape.depth)},
      qp{node.driver.make_qp(cq, cq, shape)},
      buffer{node.driver.make_buffer(buffer_size, harness::all_access, 0, true)} {}

void End::send(const abi::SendWqe& wqe, const Sges& sges) {
    harness::enqueue(qp.sq, wqe, sges);
    node.driver.ring_send(qp);
}

void End::expect(u64 wr_id, const Sges& sges) {
    harness::enqueue(qp.rq, abi::RecvWqe{wr_id, 0, 0}, sges);
    node.driver.ring_recv(qp);
}

std::vector<abi::Cqe> End::completions() {
    std::vector<abi::Cqe> all;
    while (const auto entry = cq.poll()) all.push_back(*entry);
    return all;
}

std::vector<u32> End::statuses() {
    std::vector<u32> all;
    for (const abi::Cqe& entry : completions()) all.push_back(entry.status);
    return all;
}

void Rig::connect(End& one, End& other, const Tweak& tweak) {
    for (const auto& [end, peer] : {std::pair{&one, &other}, std::pair{&other, &one}}) {
        abi::QpAttributes attributes = harness::attributes_towards(peer->node.device.mac, {}, peer->qp.number);
        attributes.path_mtu = abi::mtu_code(mtu);
        attributes.sq_psn = attributes.rq_psn = first_psn;
        if (tweak) tweak(attributes);
        attributes.address.dgid = peer->node.address(attributes.address.sgid_index);
        end->node.driver.bring_up(end->qp, attributes);
    }
}

void Rig::receive_alone(ConstBytes frame) {
    receive(frame);
    engine.end_receiving();
}

void Rig::deliver(ConstBytes frame) {
    engine.begin_turn(now);
    receive_alone(frame);
    settle();
}

bool Rig::turn() {
    begin_turn();
    if (waiting_.empty()) {
        for (const auto& [descriptor, sender] : transmit()) {
            waiting_.emplace_back(ConstBytes{descriptor.frame, descriptor.size}).sent = now;
            (&sender->adapter == &a.adapter ? a : b).sent.push_back(waiting_.back());
        }
    }
    for (u32 taken = 0; taken < link_burst && !waiting_.empty(); ++taken, waiting_.pop_front()) {
        if (link(waiting_.front())) receive_alone(waiting_.front().bytes);
    }
    engine.end_turn();
    return engine.has_work() || !waiting_.empty();
}

void Rig::settle() {
    for (u32 turns = 0; turn(); ++turns) {
        if (turns > 1'000'000) throw std::logic_error{"the transport never comes to rest"};
    }
}

void Rig::pass(Duration duration) {
    const Time end = now + duration;
    for (settle(); engine.deadline() <= end; settle()) now = std::max(now, engine.deadline());
    now = end;
}

Data Rig::forge(const End& from, const End& to, wire::Headers headers, ConstBytes payload) {
    headers.dest_qp = to.qp.number;
    Data buffer(wire::buffer_size);
    const wire::HeaderTemplate header_template{
        {from.node.device.mac, to.node.device.mac, from.node.address(0), to.node.address(0)}};
    wire::TxDescriptor descriptor{};
    header_template.begin(descriptor, buffer.data(), headers, static_cast<u32>(payload.size()));
    std::ranges::copy(payload, descriptor.payload().begin());
    descriptor.append_icrc();
    return copy_of({descriptor.frame, descriptor.size});
}

void Rig::inject(const End& from, const End& to, Operation operation, wire::Headers headers, ConstBytes payload) {
    headers.opcode = wire::opcode(wire::Service::rc, operation);
    deliver(forge(from, to, headers, payload));
}

}  // namespace pvroce::test
