// The datagrams that --udp and --netdev cut into frames.
#include "emu/wire/packet.hpp"
#include "emu/wire/segments.hpp"
#include "tests/fuzz/script.hpp"

namespace pvroce::fuzz {
namespace {

wire::HeaderTemplate headers_for(bool is_ipv4) {
    const Gid address = *Gid::parse(is_ipv4 ? "192.0.2.1" : "2001:db8::1");
    return wire::HeaderTemplate{{.source = address, .dest = address}};
}

// Each step is a datagram. Its action's low bits choose the family and the rule for ids, and its operand the size of
// the segments.
void run_datagrams(const Script& script) {
    Data buffer(wire::buffer_size);
    for (const auto& [action, operand, bytes] : script) {
        wire::SegmentSplitter splitter;
        splitter.start(headers_for((action & 1) != 0).bytes(), bytes, operand * 4U + (action >> 6), (action & 2) != 0);
        while (!splitter.is_done()) {
            Bytes frame;
            wire::Packet packet;
            if (splitter.next(buffer.data(), frame) == Cause::none)
                require(wire::parse(frame, packet) != Cause::bad_icrc, "a frame with a wrong ICRC has passed");
        }
    }
}

std::vector<Script> datagram_seeds() {
    Script script;
    for (const u8 action : {0, 1, 3}) {
        Data buffer(wire::buffer_size);
        wire::TxDescriptor packet{};
        headers_for(action != 0)
            .begin(packet, buffer.data(), {.opcode = wire::opcode(wire::Service::rc, wire::Operation::send_only)}, 64);
        packet.append_icrc();
        const ConstBytes transport = wire::peek_transport(packet.bytes());
        Step& datagram = script.emplace_back(Step{action, static_cast<u8>(transport.size() / 4), {}});
        for (int copies = 0; copies < 3; ++copies)
            datagram.bytes.insert(datagram.bytes.end(), transport.begin(), transport.end());
    }
    return {script};
}

}  // namespace

const Target datagrams_target{"datagrams", run_datagrams, datagram_seeds};

}  // namespace pvroce::fuzz
