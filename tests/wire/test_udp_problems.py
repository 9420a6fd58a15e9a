"""What --udp says when the network or its options are wrong, and whom it does not hear."""

import re
import struct
import subprocess
import sys

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from support.frames import packet_socket
from vmlab.daemon import Daemon, wait_until
from vmlab.host import Host, Program
from vmlab.machines import two_sites
from vmlab.pairs import run_pair

FAMILIES = ["ipv4", "ipv6"]
# It passes datagrams on from an address and port of its own, which is what NAT does.
RELAY = """
import socket, sys
relay = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
relay.bind(("", 4791))
print("ready", flush=True)
for _ in range(100):
    relay.sendto(relay.recv(9000), (sys.argv[1], 4791))
"""
# Without it, the kernel would answer each ACK with an ICMP error.
LISTENER = """
import socket, time
listener = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
listener.bind(("", 4791))
print("ready", flush=True)
time.sleep(120)
"""
FLOOD = """
import random, socket, sys, time
flood = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
flood.setsockopt(socket.IPPROTO_UDP, 103, 64)  # UDP_SEGMENT
noise = random.Random(1)
end = time.monotonic() + 60
for _ in range(2_000_000):
    if time.monotonic() < end:
        flood.sendto(noise.randbytes(noise.randrange(64 * 64)), (sys.argv[1], 4791))
"""


def says(host, command, line):
    """Waits until the command's run has printed that line, and gives all that it has printed."""
    with host.start(f"{command}; exec sleep 60") as program:
        try:
            wait_until(lambda: re.search(f"^pvroce: .*{line}", program.output(), re.MULTILINE), line, 30)
        except TimeoutError as error:
            raise AssertionError(program.output()) from error
        return program.output()


def refusal(host, *options):
    result = subprocess.run([*host.daemon.pvroce, "run", *options, "true"], env=host.daemon.environment,
                            capture_output=True, text=True, timeout=30)
    assert result.returncode != 0 and result.stderr.count("\n") == 1
    return result.stderr


def python(namespace, script, *arguments):
    return Program([*namespace.launcher, sys.executable, "-c", script, *arguments], {"PATH": "/usr/bin"}, "/")


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_listens(machines, family):
    server, client = machines
    address = getattr(server.site, family)
    with client.start("exec sleep 60") as bystander:
        says(client, f"rping -c -a {address}", f"{address} answers that nothing listens on UDP port 4791")
        with server.start("exec sleep 60"):
            wait_until(lambda: server.daemon.status()["udp"], "the port")
            says(client, f"rping -c -a {address}", f"the connection to {address} port 7174 failed: no program listens")
        assert bystander.output() == ""


@pytest.mark.parametrize("family", FAMILIES)
def test_a_firewall_answers(machines, routed, family):
    server, client = machines
    address = getattr(server.site, family)
    routed[2].run(f"ip route add prohibit {address}")
    says(client, f"rping -c -a {address}", f"a firewall refuses the packets for {address}: allow UDP port 4791")


def test_a_firewall_is_silent(machines, routed):
    server, client = machines
    routed[2].run("ip rule add ipproto udp dport 4791 blackhole")
    with server.serve("ib_write_bw -F"):
        says(client, f"ib_write_bw -F -u 10 {server.site.ipv4}",
             f"connected to {server.site.ipv4}: a WRITE failed.*never answered.*UDP port 4791 is open both ways")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_path_mtu_is_too_small(machine, family):
    with two_sites(9000, routed=True) as (left, right, router), machine(left) as server, machine(right) as client:
        router.run("ip link set left mtu 1400")
        left.namespace.run("ip link set wire mtu 1400")
        address = getattr(left, family)
        with server.serve(f"rping -s -a {address}"):
            says(client, f"rping -c -a {address}", f"{address} port 7174 failed: its link is too narrow")
        left.namespace.run("ip link set wire mtu 9000")
        indices = [host.gid_index(getattr(host.site, family)) for host in (server, client)]
        with server.serve(f"ib_write_bw -F -x {indices[0]}"):
            says(client, f"ib_write_bw -F -x {indices[1]} {left.ipv4}",
                 f"packets for {address} are too long for the path, whose MTU is 1400: use a path_mtu of at most 1024")
        # The kernel now knows the path's MTU, and rdma_cm follows it.
        command = f"rping -V -S 65000 -C 3 -a {address}"
        run_pair(server, f"{command} -s", client, f"{command} -c")


def test_nat(machines, routed):
    server, client = machines
    with python(routed[2], RELAY, server.site.ipv4) as relay, server.serve("rping -s") as listening:
        wait_until(relay.output, "the relay")
        with client.start("exec rping -c -a 198.51.100.254"):
            wait_until(lambda: "every packet from 192.0.2.254 has a wrong ICRC, so NAT" in listening.output(), "NAT")


def test_a_wrong_source_or_no_route_is_named(machines):
    server, client = machines
    with server.serve("ib_write_bw -F"):
        says(client, f"ib_write_bw -F -x {client.gid_index('127.0.0.1')} {server.site.ipv4}",
             rf"127.0.0.1 at GID index \d cannot reach {server.site.ipv4} through --udp: use {client.site.ipv4} at GID "
             "index 0")
    client.namespace.run("ip route delete default")
    says(client, f"rping -c -a {server.site.ipv4}", f"has a route to {server.site.ipv4}")


def test_the_port_is_taken(machine, routed):
    cores = ["--lcores=0@(0-1),1@(0-1)", "--no-huge", "--no-shconf", "--no-telemetry", "--"]
    with machine(routed[0], daemon=[*cores, "--udp"]), machine(routed[0], daemon=cores) as second:
        assert "UDP port 4791 is taken, so Soft-RoCE or another pvroced is active here" in refusal(second, "--udp")
        assert second.daemon.status()["udp"] is None
        with pytest.raises(RuntimeError, match="UDP port 4791 is taken"), machine(routed[0], daemon=["--udp"]):
            pass


def test_wrong_options_are_refused(programs, machines):
    host, _ = machines
    for options, complaint in [
            (["--udp=eth0"], "--udp=eth0 is wrong: give an IP address"),
            (["--udp=192.0.2.1:4791"], "The port is always 4791"),
            (["--udp", "203.0.113.9"], "--udp=203.0.113.9: this machine has no such address"),
            (["--udp", "--udp-peers", "192.0.2.0/24,198.51.100.0/24"], "give addresses or prefixes joined by +"),
            (["--udp-peers=192.0.2.0/24"], "--udp-peers requires --udp")]:
        assert complaint in refusal(host, *options)
    with Host(host.namespace, host.daemon, options=["--udp", "192.0.2.1"]).start("exec sleep 60"):
        wait_until(lambda: "192.0.2.1:4791" in host.namespace.run("ss -Huln"), "the port")
        assert "on 192.0.2.1 only: use --udp=192.0.2.1" in refusal(host, "--udp")
    wait_until(lambda: host.daemon.status()["udp"] is None, "the port to close")
    with Daemon(programs, ["--netdev=wire"], launcher=host.namespace.launcher) as daemon:
        assert "already reach the network through wire: leave out --udp" in refusal(Host(None, daemon), "--udp")


def test_a_run_is_told_if_its_address_cannot_come_first(machines):
    server, client = machines
    with Host(client.namespace, client.daemon).serve("ib_write_bw -F -p 18700"):
        wait_until(lambda: client.daemon.counters()["clients"] == 2, "the other program")
        index = re.search(rf"{client.site.ipv4} stays at GID index (\d)", client.run("true"))[1]
        run_pair(server, "verbs-check rc 0 18600", client, f"verbs-check rc {index} 18600 {server.site.ipv4}")


@pytest.mark.parametrize("run, daemon, is_heard", [
    ([], [], False), ([], ["--udp"], True),
    (["--udp", "--udp-peers=198.51.100.0/24+2001:db8::/32"], [], True),
    (["--udp", "--udp-peers=198.51.100.3"], [], False), (["--udp=2001:db8::1"], [], False),
    (["--udp"], ["--udp-peers=203.0.113.0/24"], False),
], ids=str)
def test_who_is_heard(machine, routed, run, daemon, is_heard):
    """Another run keeps the port open. A listener must not see the request, nor a QP a datagram."""
    left, right, router = routed
    with (machine(left, run, daemon) as server, machine(right) as client,
          Host(left.namespace, server.daemon, options=["--udp"]).start("exec sleep 60")):
        wait_until(lambda: server.daemon.status()["udp"], "the port")
        with server.serve("rping -s -C 1 -a ::"), client.start(f"exec rping -c -C 1 -a {left.ipv4}") as connecting:
            wait_until(lambda: connecting.process.poll() is not None or server.daemon.status()["udp"]["errors"],
                       "the request")
            assert (connecting.process.poll() == 0) == is_heard
        with Exposed(server, router, "::ffff:127.0.0.1", "127.0.0.1") as exposed:
            before = server.daemon.status()["udp"]["errors"].get("unheard_peer", 0)
            exposed.link.send(bytes(exposed.datagram(right.ipv4)))
            if is_heard:
                assert "PASSED  ] 1 test" in exposed.program.wait()
            else:
                wait_until(lambda: server.daemon.status()["udp"]["errors"].get("unheard_peer", 0) > before, "the drop")
                assert next(qp for qp in server.daemon.status()["qp_list"] if qp["number"] == exposed.ud)[
                    "rx_packets"] == 0


class Exposed:
    """A program with one page open to `peer`'s QP 0x42, and the router's end of its link."""

    def __init__(self, host, router, peer, own):
        self.own = host.site.ipv4
        self.mac = re.search(r"ether (\S+)", host.namespace.run("ip link show wire"))[1]
        self.link = packet_socket(router, "left")
        self.program = host.start(f"PEER={peer} GID={host.gid_index(own)} "
                                  "exec host-tests --gtest_filter=OnWire.Exposed")
        wait_until(lambda: "region" in self.program.output() or self.program.process.poll(), "the client")
        self.ud, self.rc = map(int, re.findall(r"^qp (\d+)", self.program.output(), re.MULTILINE)[:2])
        self.address, self.rkey = map(int, re.search(r"region (\d+) (\d+)", self.program.output()).groups())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.program.__exit__()
        self.link.close()

    def frame(self, source, transport, number=0, port=50000):
        return (Ether(src="02:00:00:00:00:02", dst=self.mac) / IP(src=source, dst=self.own, id=number, flags="DF")
                / UDP(sport=port, dport=4791, chksum=0) / transport)

    def datagram(self, source):
        return self.frame(source, BTH(opcode=100, dqpn=self.ud, padcount=1)
                          / (struct.pack(">II", 0x11111111, 0x42) + bytes(4)))

    def write(self, source, psn, **fields):
        return bytes(self.frame(source, BTH(opcode=10, dqpn=self.rc, psn=psn, ackreq=1)
                                / (struct.pack(">QII", self.address, self.rkey, 4) + b"data"), **fields))

    def acknowledged_psn(self):
        while BTH not in (frame := Ether(self.link.recv(65536))):
            pass
        return frame[BTH].psn


def test_any_ipv4_id_is_solved_for_and_damage_is_counted(machines, routed):
    server, _ = machines
    source = "192.0.2.254"
    with (python(routed[2], LISTENER) as listener,
          Exposed(server, routed[2], f"::ffff:{source}", server.site.ipv4) as exposed):
        wait_until(listener.output, "the listener")
        for psn, number in enumerate([0, 1, 0x1234, 0xffff], 0xffff00):
            good = exposed.write(source, psn, number=number)
            exposed.link.send(good[:-6] + b"X" + good[-5:])
            exposed.link.send(good)
            assert exposed.acknowledged_psn() == psn
        # A peer that uses --udp has only a few ids.
        exposed.link.send(exposed.write(source, 0xffff04, number=64, port=4791))
        for stray in b"", b"hello", bytes(2000)[:1401], b"\xee" * 64:
            exposed.link.send(bytes(exposed.frame(source, stray)))
        exposed.link.send(bytes(exposed.frame(source, BTH(opcode=4, dqpn=5))))
        expected = {"bad_icrc": 5, "malformed_frame": 4, "unknown_qp": 1}
        wait_until(lambda: sum(server.daemon.status()["udp"]["errors"].values()) >= 10, "the drops")
        assert server.daemon.status()["udp"]["errors"] == expected
        exposed.link.send(bytes(exposed.datagram(source)))
        assert "PASSED  ] 1 test" in exposed.program.wait() and "pvroce:" not in exposed.program.output()


def test_a_flood_does_not_starve_local_traffic(machines, routed):
    host, _ = machines
    with host.start("exec sleep 120") as idle, python(routed[2], FLOOD, host.site.ipv4) as flood:
        wait_until(lambda: (host.daemon.status()["udp"] or {}).get("errors", {}).get("bad_icrc", 0) > 1000, "the flood")
        # On the wire path, the flooded core does all of the work.
        local = Host(host.namespace, host.daemon, path="wire")
        command = "rping -v -V -S 65000 -C 100 -a 127.0.0.1"
        assert local.run_pair(f"{command} -s", f"{command} -c")[1].count("ping data: rdma-ping-") == 100
        assert flood.process.poll() is None and idle.output() == ""
