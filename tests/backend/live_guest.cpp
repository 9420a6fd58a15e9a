#include "tests/backend/live_guest.hpp"

namespace pvroce::test {
namespace {

pmd::DataPlane& plane() {
    static const auto started = [] {
        harness::or_throw(pmd::start_eal({}));
        return harness::or_throw(pmd::DataPlane::start({std::nullopt, std::nullopt}, pmd::Idle::sleep));
    }();
    return *started;
}

rm::GidClaims& claims() {
    static rm::GidClaims all;
    return all;
}

std::unique_ptr<daemon::ServedDevice> open_device(u8 number, const GuestOptions& options) {
    const offload::Options card{card_name(), {Prefix::parse(options.managed).value()}};
    return harness::or_throw(daemon::ServedDevice::open(plane(), fmt::format("vm{}", number), {{2, 0, 0, 0, 1, number}},
                                                        wire::largest_path_mtu, card));
}

abi::SendWqe addressed(abi::SendWqe wqe, const Gid& to, const Mac& mac, Qpn qpn, u32 qkey) {
    wqe.wr.ud = {raw(qpn), qkey, {.hop_limit = 64}};
    store(wqe.wr.ud.av.dgid, to);
    store(wqe.wr.ud.av.dmac, mac);
    return wqe;
}

abi::Cqe await_entry(DriverCq& cq) {
    std::optional<abi::Cqe> entry;
    if (!eventually([&] { return (entry = cq.poll()).has_value(); })) throw std::runtime_error{"no completion came"};
    return *entry;
}

}  // namespace

std::string card_name() {
    const char* const name = std::getenv("PVROCE_CARD");
    return name != nullptr ? name : "";
}

LiveGuest::LiveGuest(u8 number, const GuestOptions& options)
    : address{gid(fmt::format("192.0.2.{}", 10 + number))},
      served{open_device(number, options)},
      driver{{served->device_context(), claims(), number, wire::no_vlan, {}, options.mapped_doorbells}, ram} {
    driver.boot();
    driver.bind(0, address);
}

// The driver's RAM and interrupts go before its device does.
LiveGuest::~LiveGuest() { driver.device.reset(); }

std::optional<u32> LiveGuest::await(abi::Event event) {
    abi::DriverRing& ring = driver.async_ring;
    while (eventually([&ring] { return ring.has_entry(); })) {
        const auto entry = load<abi::AsyncEntry>(ring.slot(ring.head++));
        ring.publish_head();
        if (entry.event == raw(event)) return entry.handle;
    }
    return std::nullopt;
}

Key LiveGuest::dma_key() {
    return driver.command(abi::CreateMr{0, 0, {}, driver.pd, abi::access::local_write, abi::CreateMr::physical, 0})
        .lkey;
}

Endpoint::Endpoint(LiveGuest& owner, const QpShape& shape)
    : guest{owner},
      cq{guest.driver.make_cq(4 * shape.depth)},
      qp{guest.driver.make_qp(cq, cq, shape)},
      buffer{guest.driver.make_buffer(size, harness::all_access, 1000, true)} {
    std::ranges::copy(pattern(size, raw(qp.number) + guest.address.bytes[15] * 1000), buffer.bytes.begin());
}

void Endpoint::connect(const Endpoint& peer, const Rig::Tweak& tweak) {
    abi::QpAttributes attributes =
        harness::attributes_towards(peer.guest.device().mac, peer.guest.address, peer.qp.number);
    attributes.qkey = qkey;
    if (tweak) tweak(attributes);
    guest.driver.bring_up(qp, attributes);
}

void connect(Endpoint& one, Endpoint& other, const Rig::Tweak& tweak) {
    one.connect(other, tweak);
    other.connect(one, tweak);
}

void Endpoint::send(const abi::SendWqe& wqe, const Sges& sges) {
    if (!eventually([this] { return qp.sq.has_room(); })) throw std::runtime_error{"the send ring stays full"};
    harness::enqueue(qp.sq, wqe, sges);
    guest.driver.ring_send(qp);
}

void Endpoint::expect(u64 wr_id, const Sges& sges) {
    harness::enqueue(qp.rq, abi::RecvWqe{wr_id, 0, 0}, sges);
    guest.driver.ring_recv(qp);
}

abi::Cqe Endpoint::next() { return await_entry(cq); }

Outcomes Endpoint::outcomes(u32 count) {
    Outcomes all;
    while (all.size() < count) {
        const abi::Cqe entry = next();
        all.emplace_back(entry.wr_id, entry.status);
    }
    return all;
}

abi::SendWqe datagram(const Endpoint& to, u64 wr_id, u32 opcode) {
    return addressed(request(opcode, wr_id), to.guest.address, to.guest.device().mac, to.qp.number, Endpoint::qkey);
}

MadEndpoint::MadEndpoint(LiveGuest& owner)
    : guest_{owner},
      key_{owner.dma_key()},
      send_cq_{owner.driver.make_cq(2 * slots)},
      recv_cq_{owner.driver.make_cq(2 * slots)},
      qp_{owner.driver.make_qp(send_cq_, recv_cq_, {.type = abi::QpType::gsi, .depth = 2 * slots, .sges = 2})},
      pages_{owner.driver.allocate((slots + 1) * slot_size)} {
    owner.driver.bring_up(qp_, {.qkey = abi::gsi_qkey});
    for (u32 slot = 0; slot < slots; ++slot) offer(slot);
}

void MadEndpoint::offer(u64 slot) {
    const Sges place{{raw(pages_.start) + slot * slot_size, slot_size, raw(key_)}};
    harness::enqueue(qp_.rq, abi::RecvWqe{slot, 0, 0}, place);
    guest_.driver.ring_recv(qp_);
}

u32 MadEndpoint::send(ConstBytes mad, const Gid& to, const Mac& mac, u8 gid_index) {
    constexpr u32 header = 24;
    const GuestAddress place = pages_.start + slots * slot_size;
    std::ranges::copy(mad, guest_.driver.at(place));
    const Sges parts{{raw(place), header, raw(key_)},
                     {raw(place) + header, static_cast<u32>(mad.size()) - header, raw(key_)}};
    abi::SendWqe wqe = addressed(request(PVRDMA_WR_SEND), to, mac, Qpn::gsi, abi::gsi_qkey);
    wqe.wr.ud.av.gid_index = gid_index;
    harness::enqueue(qp_.sq, wqe, parts);
    guest_.driver.ring_send(qp_);
    return await_entry(send_cq_).status;
}

std::optional<MadEndpoint::Arrival> MadEndpoint::receive(Duration timeout) {
    if (!eventually([this] { return recv_cq_.ring.has_entry(); }, timeout)) return std::nullopt;
    const abi::Cqe entry = await_entry(recv_cq_);
    const u8* const bytes = guest_.driver.at(pages_.start + entry.wr_id * slot_size);
    const u8* const ip = bytes + abi::grh_size - wire::ipv4_size;
    EXPECT_EQ(entry.status, success);
    EXPECT_EQ(entry.src_qp, raw(Qpn::gsi));
    EXPECT_EQ(entry.network_hdr_type, PVRDMA_NETWORK_IPV4);
    EXPECT_EQ(wire::finish_checksum(wire::sum_words({ip, wire::ipv4_size})), 0);
    EXPECT_TRUE(guest_.device().gids.holds(Gid::from_ipv4(ip + 16)));
    const Arrival arrival{wire::Mad::parse({bytes + abi::grh_size, entry.byte_len - abi::grh_size}).value(),
                          Gid::from_ipv4(ip + 12)};
    offer(entry.wr_id);
    return arrival;
}

}  // namespace pvroce::test
