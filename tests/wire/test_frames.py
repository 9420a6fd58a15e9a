"""Frames that scapy makes, good and bad, on a wire to a host program's QPs."""

import re
import shutil
import struct

import pytest
from scapy.contrib.roce import AETH, BTH, cnp
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1Q, Ether

from support.frames import packet_socket, with_icrc
from vmlab.daemon import Daemon, wait_until
from vmlab.host import Host, Namespace

OURS, THEIRS = "02:00:00:00:00:01", "02:00:00:00:00:02"
FIRST_PSN = 0xffff00
WRITE_ONLY, READ, ACK, UD_SEND = 10, 12, 17, 100
UPLINKS = {
    "netdev": ["--netdev", "near"],
    "af_packet": ["--no-huge", "--no-shconf", "--no-telemetry", "--vdev", "net_af_packet,iface=near", "--",
                  "--tap", "roce0"],
}


class Peer:
    def __init__(self, host, wire, ipv4):
        self.daemon, self.wire, self.ipv4 = host.daemon, wire, ipv4
        self.ours, self.theirs = ("192.0.2.1", "192.0.2.2") if ipv4 else ("2001:db8::1", "2001:db8::2")
        self.mac = self.daemon.counters()["mac"]
        self.program = host.start(f"PEER={'::ffff:' * ipv4}{self.theirs} GID={host.gid_index(self.ours)} "
                                  "exec host-tests --gtest_filter=OnWire.Exposed")
        wait_until(lambda: "region" in self.program.output() or self.program.process.poll(), "the client")
        self.ud, *self.rc = map(int, re.findall(r"^qp (\d+)", self.program.output(), re.MULTILINE))
        self.address, self.rkey = map(int, re.search(r"region (\d+) (\d+)", self.program.output()).groups())
        self.psn = FIRST_PSN

    def frame(self, transport):
        network = (IP if self.ipv4 else IPv6)(src=self.theirs, dst=self.ours)
        return Ether(src=THEIRS, dst=self.mac) / network / UDP(sport=50000, dport=4791, chksum=0) / transport

    def write(self, data=b"evil", offset=0, length=None, **fields):
        reth = struct.pack(">QII", self.address + offset, self.rkey, len(data) if length is None else length)
        return self.frame(BTH(**{"opcode": WRITE_ONLY, "dqpn": self.rc[0], "psn": self.psn, "ackreq": 1, **fields})
                          / (reth + data))

    def datagram(self, qkey=0x11111111, size=3):
        pad = -size % 4
        return self.frame(BTH(opcode=UD_SEND, dqpn=self.ud, padcount=pad)
                          / (struct.pack(">II", qkey, 0x42) + bytes(size + pad)))

    def answer(self):
        while BTH not in (frame := Ether(self.wire.recv(65536))):
            assert "unreach" not in frame.summary().lower()
        icrc = frame[BTH].compute_icrc(None) if self.ipv4 else with_icrc(frame)[-4:]
        assert (frame.original[-4:], frame[BTH].dqpn) == (icrc, 0x42)
        return frame

    def accepts(self, data):
        self.wire.send(data)
        answer = self.answer()
        assert (answer[BTH].opcode, answer[BTH].psn, answer[AETH].syndrome) == (ACK, self.psn, 0x1f)
        self.psn += 1

    def errors(self):
        status = self.daemon.status()
        return {**status["uplink"]["errors"], **status["devices"][0]["errors"]}

    def drops(self, cause, *frames):
        expected = self.errors()
        expected[cause] = expected.get(cause, 0) + len(frames)
        for frame in frames:
            self.wire.send(frame if isinstance(frame, bytes) else with_icrc(frame))
        wait_until(lambda: self.errors() == expected, f"{expected}")

    def read(self, size):
        reth = struct.pack(">QII", self.address, self.rkey, size)
        self.wire.send(with_icrc(self.frame(BTH(opcode=READ, dqpn=self.rc[0], psn=self.psn) / reth)))
        self.psn += 1
        return bytes(self.answer())[-4 - size:-4]


@pytest.fixture(params=[("netdev", True), ("netdev", False), ("af_packet", True)], ids=str)
def peer(request, programs, test_programs):
    uplink, ipv4 = request.param
    interface = "near" if uplink == "netdev" else "roce0"
    with Namespace(privileged=True) as namespace, Namespace(privileged=True, beside=namespace) as outside:
        namespace.run(f"ip link add name near address {OURS} mtu 9000 up type veth "
                      f"peer name far address {THEIRS} mtu 9000 netns {outside.pid}")
        outside.run("""
            ip link set far up
            ip address add 192.0.2.2/24 dev far
            ip address add 2001:db8::2/64 dev far nodad
        """)
        with (Daemon(programs, UPLINKS[uplink], launcher=namespace.launcher) as daemon,
              packet_socket(outside, "far") as wire):
            wait_until(lambda: daemon.status()["uplink"]["up"], "the link")
            namespace.run(f"ip address add 192.0.2.1/24 dev {interface}; "
                          f"ip address add 2001:db8::1/64 dev {interface} nodad")
            (daemon.folder.parent / "plugins").mkdir()
            for name in ("host-tests", "plugins/libplugin.so"):
                shutil.copy(test_programs / name, daemon.folder.parent / name)
            started = Peer(Host(namespace, daemon), wire, ipv4)
            with started.program:
                yield started
                # It checks the memory around its MR, and that its other QPs still work.
                wire.send(with_icrc(started.datagram()))
                assert "PASSED  ] 1 test" in started.program.wait()


def in_flight(data, offset, bits):
    return data[:offset] + bytes([data[offset] ^ bits]) + data[offset + 1:]


def test_what_a_network_may_change_is_accepted_and_the_rest_dropped(peer):
    hop_limit, dscp, flow_label = (22, 0x0f), (15, 0xfc), (15, 0x02)
    if not peer.ipv4:
        hop_limit, dscp, flow_label = (21, 0x0f), (14, 0x0f), (17, 0xff)
    for change in hop_limit, dscp, flow_label:
        peer.accepts(in_flight(with_icrc(peer.write(b"good")), *change))
    untagged = with_icrc(peer.write(b"good"))
    peer.accepts(untagged[:12] + b"\x81\x00" + bytes(Dot1Q(vlan=5))[:2] + untagged[12:])

    source_port = 34 if peer.ipv4 else 54
    good = with_icrc(peer.write())
    peer.drops("bad_icrc", in_flight(good, source_port, 1), in_flight(good, len(good) - 5, 1),
               *[in_flight(good, 18, 1)] * peer.ipv4)
    assert peer.read(4) == b"good"


def test_bad_frames_are_counted_by_cause_and_write_nothing(peer):
    good = with_icrc(peer.write())
    transport = 42 if peer.ipv4 else 62
    peer.drops("malformed_frame", *(good[:size] for size in (transport, transport + 11, len(good) - 1)))
    peer.drops("malformed_frame", peer.write(opcode=31), peer.write(version=1), in_flight(good, transport - 3, 4))
    # The kernel keeps fragments from DPDK's af_packet, to reassemble them.
    is_netdev = peer.daemon.status()["uplink"]["driver"] == "netdev"
    if peer.ipv4 and is_netdev:
        peer.drops("malformed_frame", bytes(fragment(Ether(bytes(peer.write(bytes(512)))), 256)[0]))
    peer.drops("frame_too_long" if is_netdev else "malformed_frame", peer.write(bytes(8000)))
    peer.drops("bad_pkey", peer.write(pkey=0x8001))
    peer.drops("unknown_qp", peer.write(dqpn=0x1234))
    peer.drops("wrong_service", peer.write(dqpn=peer.ud))
    peer.drops("bad_qkey", peer.datagram(qkey=1))
    peer.drops("receive_too_short", peer.datagram(size=1000))
    for field in "src", "dst":
        stranger = peer.write()
        setattr(stranger.payload, field, "192.0.2.9" if peer.ipv4 else "2001:db8::9")
        peer.drops("wrong_address", stranger)
    for_another, our_own = peer.write(), peer.write()
    for_another.dst, our_own.src = "02:00:00:00:00:09", peer.mac
    peer.drops("foreign_frame", for_another, our_own)

    invalid_request, access_error = 0x61, 0x62
    refused = [(dict(length=8), invalid_request), (dict(data=bytes(1028)), invalid_request),
               (dict(offset=4093), access_error)]
    for qp, (fields, syndrome) in zip(peer.rc[1:], refused):
        peer.wire.send(with_icrc(peer.write(dqpn=qp, **fields)))
        assert peer.answer()[AETH].syndrome == syndrome
    assert peer.read(1024) == bytes(1024)


def test_a_mark_draws_a_cnp_and_a_cnp_is_heard(peer):
    peer.wire.send(in_flight(with_icrc(peer.write(ackreq=0)), 15, 0x03 if peer.ipv4 else 0x30))
    assert peer.answer().original[-32:-4] == bytes(peer.frame(cnp(0x42)))[-32:-4]
    peer.wire.send(with_icrc(peer.frame(cnp(peer.rc[0]))))
    wait_until(lambda: peer.daemon.counters()["cnps_received"] == 1, "the CNP")
