// Our parser and builder against what Linux Soft-RoCE really sent.
#include <filesystem>
#include <fstream>

#include "emu/wire/mad.hpp"
#include "tests/support/rig.hpp"

namespace pvroce::test {
namespace {

std::vector<Data> read_capture(const std::filesystem::path& path) {
    constexpr std::size_t file_header = 24;
    constexpr std::size_t record_header = 16;
    std::ifstream stream{path, std::ios::binary};
    const Data file{std::istreambuf_iterator<char>{stream}, {}};
    std::vector<Data> frames;
    for (std::size_t at = file_header; at < file.size(); at += record_header + frames.back().size()) {
        frames.push_back(copy_of(ConstBytes{file}.subspan(at + record_header, load<u32>(&file[at + 8]))));
    }
    return frames;
}

std::vector<Data> capture(const std::string& name) { return read_capture(PVROCE_CAPTURES "/" + name + ".pcap"); }

wire::Packet parsed(const Data& frame) {
    wire::Packet packet;
    EXPECT_EQ(wire::parse(frame, packet), Cause::none);
    return packet;
}

Cause verdict(ConstBytes frame) {
    wire::Packet packet;
    return wire::parse(frame, packet);
}

wire::Route route_of(const wire::Packet& packet) {
    const u8* const ip = packet.ip;
    return {.source_mac = wire::source_mac(packet.frame.data()),
            .dest_mac = wire::destination_mac(packet.frame.data()),
            .source = packet.source(),
            .dest = packet.dest(),
            .vlan = packet.vlan,
            .traffic_class = packet.ipv4 ? ip[1] : static_cast<u8>(load_big<u32>(ip) >> 20),
            .hop_limit = ip[packet.ipv4 ? 8 : 7],
            .source_port = load_big<u16>(ip + (packet.ipv4 ? wire::ipv4_size : wire::ipv6_size)),
            .ipv4_id = load_big<u16>(ip + 4)};
}

Data flipped(Data frame, std::size_t at, u8 bits = 1) {
    frame.at(at) ^= bits;
    return frame;
}

}  // namespace

TEST(Captures, EveryPacketIsAcceptedAndRebuiltByteForByte) {
    std::size_t count = 0;
    for (const auto& file : std::filesystem::directory_iterator{PVROCE_CAPTURES}) {
        if (file.path().extension() != ".pcap") continue;
        for (const Data& frame : read_capture(file)) {
            wire::Packet packet;
            ASSERT_EQ(wire::parse(frame, packet), Cause::none) << file;
            ASSERT_TRUE(wire::is_roce(frame)) << file;
            Data rebuilt(wire::buffer_size, 0xee);
            wire::TxDescriptor descriptor{};
            wire::HeaderTemplate{route_of(packet)}.begin(descriptor, rebuilt.data(), packet.headers,
                                                         static_cast<u32>(packet.payload.size()));
            descriptor.fill(descriptor.payload().data(), packet.payload.data(), descriptor.payload_size);
            descriptor.append_icrc();
            ASSERT_EQ(Data(descriptor.frame, descriptor.frame + descriptor.size), frame) << file;
            ++count;
        }
    }
    EXPECT_EQ(count, 971U);
}

// Each byte in turn is changed, and the ICRC made right again.
TEST(Captures, HeaderPredictionTakesOnlyWhatTheParserTakesAndReadsItAlike) {
    for (const char* const name : {"rc-write-imm", "rc-send-1byte", "rc-fetch-add", "vlan-ud", "ipv6-ud"}) {
        const Data model = std::ranges::min(capture(name), {}, &Data::size);
        const std::ptrdiff_t ip_offset = parsed(model).ip - model.data();
        u32 predicted = 0;
        for (std::size_t at = 0; at < model.size() - wire::icrc_size; ++at) {
            Data frame = flipped(model, at, 0x11);
            const ConstBytes covered{&frame[ip_offset], &frame[frame.size() - wire::icrc_size]};
            const wire::KnownIcrc known{covered, wire::icrc(covered)};
            store(&frame[frame.size() - wire::icrc_size], known.value);
            wire::Packet packet = parsed(model);
            EXPECT_FALSE(wire::parse_like(frame, packet, {covered, known.value ^ 1})) << name << " " << at;
            if (!wire::parse_like(frame, packet, known)) continue;
            ++predicted;
            const wire::Packet expected = parsed(frame);
            const auto view = [](const wire::Packet& of) {
                return std::tuple{of.payload.data(), of.payload.size(), of.frame.data(), of.ip,
                                  of.vlan,           of.is_congested};
            };
            EXPECT_TRUE(packet.headers == expected.headers && view(packet) == view(expected)) << name << " " << at;
        }
        // All that lies between the first 8 bytes of the BTH and the ICRC may differ.
        EXPECT_EQ(predicted, wire::peek_transport(model).size() - 8 - wire::icrc_size) << name;
    }
}

TEST(Captures, FieldsHaveTheValuesThatTheSenderUsed) {
    const auto write = capture("rc-write-imm");
    const wire::Packet only = parsed(write[2]);
    EXPECT_EQ(wire::operation_of(only.headers.opcode), Operation::write_only_immediate);
    EXPECT_EQ(only.headers.psn, Psn{0x101});
    EXPECT_EQ(only.headers.address, 0x10010000U);
    EXPECT_EQ(only.headers.length, 13U);
    EXPECT_EQ(only.headers.immediate, 0xdeadbeefU);
    EXPECT_EQ(only.payload.size(), 13U);
    EXPECT_EQ(only.source(), gid("192.0.2.1"));

    const auto add = capture("rc-fetch-add");
    EXPECT_EQ(parsed(add[0]).headers.operand, 0x10U);
    EXPECT_EQ(parsed(add[1]).headers.operand, 0x0102030405060708U);
    EXPECT_EQ(parsed(add[1]).headers.msn, 1U);
    EXPECT_EQ(parsed(capture("rc-cmp-swap")[0]).headers.compare, 0x0102030405060708U);
    EXPECT_EQ(parsed(capture("vlan-ud")[0]).headers.qkey, 0x11111111U);
    EXPECT_EQ(parsed(capture("vlan-ud")[0]).vlan, 100);
    EXPECT_EQ(parsed(capture("rc-rnr-nak")[1]).headers.syndrome, 0x3a);
}

TEST(Captures, TheSourcePortFollowsTheFlowLabelOrElseTheQpNumbers) {
    EXPECT_EQ(route_of(parsed(capture("rc-tclass")[0])).source_port, wire::source_port_for(0x12345, {}, {}));
    const auto frames = capture("rc-send-1byte");
    EXPECT_EQ(route_of(parsed(frames[0])).source_port,
              wire::source_port_for(0, parsed(frames[1]).headers.dest_qp, parsed(frames[0]).headers.dest_qp));
}

TEST(Captures, CmMessagesHaveTheValuesThatLinuxSent) {
    namespace cm = wire::cm;
    const auto frames = capture("cm-rping");
    const wire::Mad req = wire::Mad::parse(parsed(frames[0]).payload).value();
    const wire::Mad rep = wire::Mad::parse(parsed(frames[1]).payload).value();
    EXPECT_EQ(req.message(), wire::CmMessage::req);
    EXPECT_EQ(req.get<u64>(cm::req::service), 0x0106U << 16 | 7174);
    EXPECT_EQ(req.get(cm::req::flow_label), 0x4d942U);
    EXPECT_EQ(req.get(cm::req::remote_cm_timeout), 20U);
    EXPECT_EQ(req.get(cm::req::cm_retries), 15U);
    EXPECT_EQ(req.get(cm::req::ack_timeout), 17U);
    EXPECT_EQ(req.get(cm::req::retry_count), 7U);
    EXPECT_EQ(req.get(cm::req::path_mtu), abi::mtu_code(1024));
    const wire::IpHeader header = wire::IpHeader::parse(req.get(cm::req::private_data)).value();
    EXPECT_EQ(header.dest, gid("192.0.2.2"));
    EXPECT_EQ(copy_of(header.bytes()), copy_of(req.get(cm::req::private_data).first(wire::IpHeader::size)));
    EXPECT_EQ(rep.get(cm::remote_id), req.get(cm::local_id));
    const wire::Headers first_send = parsed(frames[3]).headers;
    EXPECT_EQ(first_send.psn.value(), rep.get(cm::rep::starting_psn));
    EXPECT_EQ(raw(first_send.dest_qp), rep.get(cm::rep::qpn));

    const auto rejection = capture("cm-reject-consumer");
    const wire::Mad rej = wire::Mad::parse(parsed(rejection[1]).payload).value();
    EXPECT_EQ(rej.get(cm::rej::reason), 28U);
    EXPECT_STREQ(reinterpret_cast<const char*>(rej.get(cm::rej::private_data).data()), "no thanks");
}

TEST(Icrc, IgnoresWhatRoutersAndSwitchesChange) {
    constexpr std::size_t ip = wire::ethernet_size;
    const Data v4 = capture("rc-send-1byte")[0];
    for (const std::size_t at : {ip + 1, ip + 8, ip + 10, ip + 26, ip + 32})
        EXPECT_EQ(verdict(flipped(v4, at, 0xff)), Cause::none) << at;
    const Data v6 = capture("ipv6-rc")[0];
    for (const std::size_t at : {ip, ip + 1, ip + 2, ip + 3, ip + 7})
        EXPECT_EQ(verdict(flipped(v6, at, 0x0f)), Cause::none) << at;
    EXPECT_EQ(verdict(flipped(capture("vlan-rc")[0], 15)), Cause::none);
    EXPECT_EQ(verdict(flipped(capture("vlan-ipv6-rc")[0], 15)), Cause::none);
}

TEST(Icrc, CoversTheIpv4IdTheSourcePortAndThePadding) {
    constexpr std::size_t ip = wire::ethernet_size;
    const Data v4 = capture("rc-send-1byte")[0];
    for (const std::size_t at : {ip + 5, ip + 21, v4.size() - 8, v4.size() - 5, v4.size() - 1}) {
        EXPECT_EQ(verdict(flipped(v4, at)), Cause::bad_icrc) << at;
    }
    EXPECT_EQ(verdict(flipped(capture("ipv6-rc")[0], ip + 41)), Cause::bad_icrc);
}

TEST(Parser, RefusesEveryTruncationAndIgnoresEthernetPadding) {
    for (const char* const name : {"rc-cmp-swap", "vlan-ipv6-rc", "ud-send"}) {
        Data frame = capture(name)[0];
        for (std::size_t size = 0; size < frame.size(); ++size) {
            EXPECT_EQ(verdict(copy_of({frame.data(), size})), Cause::malformed_frame) << name << ' ' << size;
        }
        frame.resize(frame.size() + 6);
        EXPECT_EQ(verdict(frame), Cause::none);
    }
}

TEST(Parser, RefusesFragments) {
    EXPECT_EQ(verdict(flipped(capture("rc-send-1byte")[0], wire::ethernet_size + 6, 0x20)), Cause::malformed_frame);
}

}  // namespace pvroce::test
