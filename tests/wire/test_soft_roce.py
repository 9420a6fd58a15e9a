"""Linux's Soft-RoCE in a guest behind the uplink, with host programs and a PVRDMA guest as its peers."""

import contextlib
import itertools
import re
import shutil

import pytest

from support.classes import all_in, capturing, classes_from
from support.doctor import examine
from support.mode import FULL
from vmlab import perftest
from vmlab.daemon import Daemon, wait_until
from vmlab.guest import Guest, PvrdmaGuest, guest_image
from vmlab.host import Host, Namespace
from vmlab.pairs import run_pair

# Ours, and Soft-RoCE's.
NETWORKS = {"ipv4": ("192.0.2.1", "192.0.2.2"), "ipv6": ("2001:db8::1", "2001:db8::2"),
            "vlan": ("198.51.100.1", "198.51.100.2")}
RELIABLE = ["ib_write_bw", "ib_read_bw", "ib_send_bw", "ib_atomic_bw", "rping"]
TOOLS = [*RELIABLE, "ib_write_bw -c UC", "ib_send_bw -c UC", "ib_send_bw -c UD"]
CLIENTS = ["pvroce", "rxe"]
LINK_MTU = {1024: 1500, 4096: 9000}
# With this seed packet 32 is lost, so that the shortest run loses one too.
RANDOM_LOSS = "drop=1%,seed=84"
CM_MESSAGES = ["REQ", "REP", "RTU", "DREQ", "DREP"]


def cells(tools, networks, mtus):
    """All of them, or else enough that every two values of different factors meet."""
    every = list(itertools.product(networks, mtus, tools, CLIENTS))
    unmet = {pair for cell in every for pair in itertools.combinations(cell, 2)}
    chosen = []
    while unmet and not FULL:
        chosen.append(max(every, key=lambda cell: len(unmet.intersection(itertools.combinations(cell, 2)))))
        unmet.difference_update(itertools.combinations(chosen[-1], 2))
    return [cell for cell in every if FULL or cell in chosen]


class SoftRoce(Guest):
    def __init__(self, namespace):
        super().__init__(guest_image(), [
            "-m", "768M", "-netdev", "tap,id=wire,ifname=wire,script=no,downscript=no",
            "-device", "virtio-net-pci,netdev=wire,mac=02:00:00:00:00:02,romfile="], namespace.launcher)
        self.gids = {}

    def bring_up(self):
        self.run(f"""
            modprobe -a virtio_net 8021q rdma_rxe rdma_ucm
            ip link set eth0 mtu 9000 up
            ip link add link eth0 name vlan up type vlan id 100
            ip address add {NETWORKS["ipv4"][1]}/24 dev eth0
            ip address add {NETWORKS["ipv6"][1]}/64 dev eth0 nodad
            ip address add {NETWORKS["vlan"][1]}/24 dev vlan
            rdma link add rxe0 type rxe netdev eth0
        """)
        wait_until(self._has_every_gid, "Soft-RoCE's GIDs")

    def _has_every_gid(self):
        found = re.findall(r"GID\[ *(\d+)\]:\s+(?:::ffff:)?(\S+),", self.run("ibv_devinfo -v"))
        self.gids = {address: int(index) for index, address in found}
        return all(address in self.gids for _, address in NETWORKS.values())


class Wire:
    """The far end of a tap is the guest's. The daemon has the near end, which is an ordinary interface."""

    def __init__(self, namespace, rxe, programs, checker):
        self.namespace, self.rxe, self.programs, self.checker = namespace, rxe, programs, checker
        self.host = None
        self.state = None

    def stop(self):
        if self.host:
            self.host.daemon.stop()
        self.host = self.state = None

    def use(self, network, mtu, *more, uplink="--netdev=wire"):
        """Gives a host whose daemon is on that network."""
        state = (network == "vlan", mtu, uplink, more)
        if self.state == state:
            return self.host
        self.stop()
        # Not every kernel has VLAN interfaces, so the switch does the tagging.
        tap = ["--tap", "roce0", "--tap-vlan", "100"] if network == "vlan" else []
        self.namespace.run(f"ip address flush dev wire scope global; ip link set wire mtu {LINK_MTU[mtu]}")
        self.rxe.run(f"ip link set eth0 mtu {LINK_MTU[mtu]}; ip link set vlan mtu {LINK_MTU[mtu]}; ip neigh flush all")
        daemon = Daemon(self.programs, [uplink, *tap, *more], launcher=self.namespace.launcher)
        self.host, self.state = Host(self.namespace, daemon), state
        shutil.copy(self.checker, daemon.folder.parent)
        self.namespace.run(f"ip address add {NETWORKS['vlan'][0]}/24 dev roce0" if tap else f"""
            ip address add {NETWORKS["ipv4"][0]}/24 dev wire
            ip address add {NETWORKS["ipv6"][0]}/64 dev wire nodad
        """)
        return self.host


@pytest.fixture(scope="module")
def wire(programs, test_programs):
    with (Namespace(privileged=True, setup="ip tuntap add name wire mode tap && ip link set wire up") as namespace,
          SoftRoce(namespace) as rxe):
        rxe.bring_up()
        shutil.copy(test_programs / "verbs-check", rxe.share)
        shutil.copy(test_programs / "cm-path", rxe.share)
        joined = Wire(namespace, rxe, programs, test_programs / "verbs-check")
        yield joined
        joined.stop()


def exchange(ours, theirs, client, command):
    """Each end is a machine, its address and its GID index. Gives the client's output."""
    (server, address, server_gid), (machine, _, gid) = (theirs, ours) if client == "pvroce" else (ours, theirs)
    if command.startswith("rping"):
        return run_pair(server, f"{command} -s -a {address}", machine, f"{command} -c -a {address}")[1]
    # Debian 12's perftest meets its peer over IPv4 only, whatever the GIDs.
    address = dict(zip(NETWORKS["ipv6"], NETWORKS["ipv4"])).get(address, address)
    return run_pair(server, command.format(gid=server_gid), machine, f"{command.format(gid=gid)} {address}")[1]


def run_tool(ours, theirs, client, tool, mtu):
    if tool == "rping":
        assert exchange(ours, theirs, client, "rping -v -V -S 65000 -C 10").count("ping data: rdma-ping-") == 10
        return
    # UC and UD have no ACKs to hold a sender back, so they stay under 200 packets.
    size, count = {"UC": (4 * mtu, 40), "UD": (mtu, 150)}.get(tool[-2:], (8, 500) if "atomic" in tool else (16384, 150))
    options = f"-F -x {{gid}} -n {count}" + ("" if "atomic" in tool else f" -s {size}")
    if client == "pvroce" and "_bw" in tool:
        # On a busy machine, the emulated guest can be silent for longer than perftest's usual retries last.
        options += " --qp-timeout=19"
    output = exchange(ours, theirs, client, f"{tool} {options}")
    assert perftest.rows(output) == [(size, count)]
    assert re.search(rf"Mtu +: {mtu}\[B\]", output)


def ends(wire, network, mtu, uplink="--netdev=wire"):
    host = wire.use(network, mtu, uplink=uplink)
    ours, theirs = NETWORKS[network]
    return (host, ours, host.gid_index(ours)), (wire.rxe, theirs, wire.rxe.gids[theirs])


@contextlib.contextmanager
def losing(daemon, fault=RANDOM_LOSS, *more):
    daemon.tool("fault", fault)
    try:
        for other in more:
            daemon.tool("fault", "--add", other)
        yield
        assert daemon.status()["faults"][0]["hits"] > 0
    finally:
        daemon.tool("fault", "off")


def random_loss(tool):
    """Linux's rping cannot end if its DREQ is lost, so rdma_cm's messages are lost in a test of their own."""
    if tool != "rping":
        return [RANDOM_LOSS]
    # Opcode 4 is an RC SEND of one packet. `send` would take in those of UD, and so the DREQ.
    return [f"{RANDOM_LOSS},opcode={kind}" for kind in ("write", "read-response")] + [
        f"drop=5%,opcode={kind}" for kind in (4, "read", "ack")]


@pytest.mark.parametrize("network, mtu, tool, client", cells(TOOLS, NETWORKS, LINK_MTU))
def test_a_host_program(wire, network, mtu, tool, client):
    run_tool(*ends(wire, network, mtu), client, tool, mtu)


@pytest.mark.parametrize("network, mtu, tool, client", cells(RELIABLE, NETWORKS, LINK_MTU))
def test_a_host_program_through_loss(wire, network, mtu, tool, client):
    both = ends(wire, network, mtu)
    with losing(wire.host.daemon, *random_loss(tool)):
        run_tool(*both, client, tool, mtu)


# rping destroys its id once it has disconnected. Linux then neither repeats the DREQ nor awaits the DREP.
@pytest.mark.parametrize("message, client", [*itertools.product(CM_MESSAGES[:3], CLIENTS),
                                             *itertools.product(CM_MESSAGES[3:], ["pvroce"])])
def test_a_lost_rdma_cm_message(wire, message, client):
    both = ends(wire, "ipv4", 1024)
    # Opcode 100 is a UD SEND, and rping has no others.
    with losing(wire.host.daemon, f"drop,opcode=100,nth={CM_MESSAGES.index(message) + 1}"):
        run_tool(*both, client, "rping", 1024)
        wait_until(lambda: wire.host.daemon.status()["faults"][0]["hits"], f"the {message}")


def test_every_byte_through_every_fault(wire):
    both = ends(wire, "ipv4", 1024)
    assert exchange(*both, "pvroce", "verbs-check rc,uc,ud {gid} 18600").count("every byte right") == 3
    wire.host.daemon.tool("fault", "drop=1%,duplicate=2%,reorder=2%,corrupt=1%")
    try:
        assert "every byte right" in exchange(*both, "rxe", "verbs-check rc {gid} 18600")
    finally:
        wire.host.daemon.tool("fault", "off")


@pytest.mark.parametrize("client", CLIENTS)
def test_atomic_write(wire, client):
    both = ends(wire, "ipv4", 1024)
    command = "verbs-check atomic-write {gid} 18600"
    assert "atomic-write: 30 operations, every byte right" in exchange(*both, client, command)
    # When Soft-RoCE sends an ATOMIC WRITE again, it gives the address as 0.
    if client == "pvroce":
        with losing(wire.host.daemon):
            assert "atomic-write: 30 operations, every byte right" in exchange(*both, client, command)


@pytest.mark.parametrize("client", CLIENTS)
def test_flush(wire, client):
    both = ends(wire, "ipv4", 1024)
    command = "verbs-check flush {gid} 18600"
    assert "flush: 30 operations, every byte right" in exchange(*both, client, command)
    # Each FLUSH is followed by an ATOMIC WRITE, which Soft-RoCE cannot send again.
    if client != "pvroce":
        return
    # Soft-RoCE does not note a FLUSH's PSN, and so never repeats its answer. Only requests may be lost, then: a FLUSH
    # (opcode 28), the WRITE before it, or the ATOMIC WRITE (29) after it.
    for fault in "drop,opcode=28,nth=9", "drop=5%,opcode=write", "drop,opcode=29,nth=9":
        with losing(wire.host.daemon, fault):
            assert "flush: 30 operations, every byte right" in exchange(*both, client, command)


@pytest.mark.parametrize("network, mtu, tool, client",
                         cells([*RELIABLE, "ib_send_bw -c UD"], ["ipv4", "ipv6"], LINK_MTU))
def test_through_a_udp_socket(wire, network, mtu, tool, client):
    run_tool(*ends(wire, network, mtu, "--udp"), client, tool, mtu)
    assert "bad_icrc" not in wire.host.daemon.status()["udp"]["errors"]


@pytest.mark.parametrize("client", CLIENTS)
def test_every_byte_through_a_udp_socket(wire, client):
    both = ends(wire, "ipv4", 1024, "--udp")
    assert exchange(*both, client, "verbs-check rc,flush {gid} 18600").count("every byte right") == 2
    with losing(wire.host.daemon):
        assert "every byte right" in exchange(*both, client, "verbs-check rc {gid} 18600")


def test_soft_roce_adopts_our_class_and_service_level(wire):
    host = wire.use("vlan", 1024, "--traffic-class=106", "--priority=3")
    theirs = NETWORKS["vlan"][1]
    output = run_pair(wire.rxe, f"cm-path {theirs}", host, f"ucmatose -C 0 -s {theirs}")[0]
    assert "traffic class 106, service level 3" in output


def test_we_adopt_those_that_linux_derives_from_a_tos(wire):
    host = wire.use("vlan", 1024, "--traffic-class=106", "--priority=3")
    ours = NETWORKS["vlan"][0]
    wire.rxe.run("ip link set vlan type vlan egress-qos-map 6:5")
    try:
        with capturing(host.daemon) as capture:
            run_pair(host, f"ucmatose -b {ours}", wire.rxe, f"ucmatose -t 144 -s {ours}")
    finally:
        wire.rxe.run("ip link set vlan type vlan egress-qos-map 6:0")
    assert classes_from(ours, capture) == all_in((36, 5))


class TestTheDoctor:
    __test__ = FULL

    @pytest.mark.parametrize("network, uplink", [("ipv4", "--netdev=wire"), ("ipv6", "--udp")])
    def test_linux_answers_each_step(self, wire, network, uplink):
        host = wire.use(network, 4096, uplink=uplink)
        peer = NETWORKS[network][1]
        with wire.rxe.serve(f"rping -s -a {peer} -S 65000"):
            findings = examine(wire.namespace.launcher, wire.programs, host.daemon.folder,
                               options=["--peer", peer, "--rping"])
        assert findings.problems() == [], findings.output
        findings.expect("RoCE", "ok", "the connection manager")
        findings.expect("packet size", "ok", "go there and back")
        findings.expect("data", "ok", "65000 bytes")


class TestAPvrdmaGuest:
    @pytest.fixture(scope="class")
    def guest(self, wire):
        daemon = wire.use("ipv4", 4096, "--vm", "a", "--traffic-class=106", "--priority=3").daemon
        with PvrdmaGuest(guest_image(), daemon, "a", 3) as started:
            started.bring_up().wait()
            yield started

    @pytest.fixture
    def both(self, wire, guest):
        theirs = NETWORKS["ipv4"][1]
        return (guest, guest.ipv4, 1), (wire.rxe, theirs, wire.rxe.gids[theirs])

    # The driver has no UC.
    @pytest.mark.parametrize("client", CLIENTS)
    @pytest.mark.parametrize("tool", [*RELIABLE, "ib_send_bw -c UD"])
    def test_each_tool(self, both, tool, client):
        run_tool(*both, client, tool, 4096)

    @pytest.mark.parametrize("tool, client", [*itertools.product(RELIABLE, CLIENTS)] if FULL
                             else zip(RELIABLE, itertools.cycle(CLIENTS)))
    def test_each_tool_through_loss(self, wire, both, tool, client):
        with losing(wire.host.daemon, *random_loss(tool)):
            run_tool(*both, client, tool, 4096)

    def test_a_vlan_is_learnt_from_arp_and_has_the_daemons_priority(self, wire, guest):
        guest.run("""
            modprobe 8021q
            ip link add link eth0 name vlan up type vlan id 100
            ip address add 198.51.100.3/24 dev vlan
        """)
        theirs = NETWORKS["vlan"][1]
        with capturing(wire.host.daemon) as capture:
            run_tool((guest, None, None), (wire.rxe, theirs, None), "pvroce", "rping", 4096)
        assert classes_from("198.51.100.3", capture) == all_in((26, 3))
        if not FULL:
            return
        # The guest's own choices come first, but its driver passes on no service level for a MAD.
        guest.run("""
            ip link set vlan type vlan egress-qos-map 6:5
            mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
            device=/sys/kernel/config/rdma_cm/$(ls /sys/class/infiniband)
            mkdir $device
            echo 144 >$device/ports/1/default_roce_tos
        """)
        with capturing(wire.host.daemon) as capture:
            run_tool((guest, None, None), (wire.rxe, theirs, None), "pvroce", "rping", 4096)
        assert classes_from("198.51.100.3", capture) == {"mad": {(36, 3)}, "data": {(36, 5)}}

    def test_the_guest_hears_of_the_link(self, wire, guest):
        with guest.start("exec stdbuf -oL ibv_asyncwatch") as watcher:
            wait_until(lambda: "async event FD" in watcher.output(), "the watcher")
            for state, event, port in ("down", "PORT_ERR", "PORT_DOWN"), ("up", "PORT_ACTIVE", "PORT_ACTIVE"):
                wire.namespace.run(f"ip link set wire {state}")
                wait_until(lambda: f"IBV_EVENT_{event}" in watcher.output(), event)
                assert port in guest.run("ibv_devinfo")
