"""The switch between the VMs' Ethernet interfaces."""

import socket
import struct

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1Q, Ether

from vmlab.daemon import Daemon

MACS = {"a": "02:00:00:00:00:01", "b": "02:00:00:00:00:02", "c": "02:00:00:00:00:03"}
V4 = IP(src="192.0.2.1", dst="192.0.2.2")


class PairedNetdev:
    def __init__(self, daemon, name):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(20)
        self.socket.connect(str(daemon.folder / f"{name}.net"))

    def send(self, frame):
        self.socket.sendall(struct.pack(">I", len(frame)) + bytes(frame))

    def receive(self):
        size, = struct.unpack(">I", self.socket.recv(4, socket.MSG_WAITALL))
        return self.socket.recv(size, socket.MSG_WAITALL)


@pytest.fixture
def network(programs):
    with Daemon(programs, [f"--vm={name},mac={mac}" for name, mac in MACS.items()]) as daemon:
        netdevs = [PairedNetdev(daemon, name) for name in MACS]
        daemon.counters("a")
        yield daemon, *netdevs
        for netdev in netdevs:
            netdev.socket.close()


def test_unicast_reaches_its_owner_and_broadcast_everyone_else(network):
    _, a, b, c = network
    unicast = Ether(src=MACS["a"], dst=MACS["b"]) / V4 / UDP(dport=9) / bytes(8000)
    broadcast = Ether(src=MACS["a"], dst="ff:ff:ff:ff:ff:ff") / V4
    a.send(unicast)
    a.send(broadcast)
    assert [b.receive(), b.receive(), c.receive()] == [bytes(unicast), bytes(broadcast), bytes(broadcast)]


def test_a_vm_cannot_forge_roce_or_another_vms_mac(network):
    daemon, a, b, _ = network
    ether = Ether(src=MACS["a"], dst=MACS["b"])
    for network_layer in (V4, Dot1Q(vlan=5) / V4, IPv6(src="2001:db8::1", dst="2001:db8::2")):
        a.send(ether / network_layer / UDP(dport=4791) / bytes(16))
    a.send(Ether(src=MACS["c"], dst=MACS["b"]) / V4)
    a.send(b"tiny")
    a.send(ether / V4)
    assert b.receive() == bytes(ether / V4)
    assert daemon.counters("a")["errors"] == {"companion_roce": 3, "wrong_address": 1, "malformed_frame": 1}
