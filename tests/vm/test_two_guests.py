"""Stock guests with the unmodified vmw_pvrdma driver, and Debian's own tools."""

import itertools
import shutil

import pytest

from support.mode import FULL
from vmlab import perftest
from vmlab.daemon import Daemon, wait_until
from vmlab.guest import PvrdmaGuest, guest_image
from vmlab.pairs import run_pair


class Lab:
    def __init__(self, daemon, test_programs):
        self.daemon = daemon
        self.image = guest_image()
        self.checkers = [test_programs / "verbs-check", test_programs / "verbs-edges"]
        self.a = PvrdmaGuest(self.image, daemon, "a", 1)
        self.b = PvrdmaGuest(self.image, daemon, "b", 2)

    def prepare(self, *guests):
        for job in [guest.bring_up() for guest in guests]:
            job.wait()
        for guest, checker in itertools.product(guests, self.checkers):
            shutil.copy(checker, guest.share)

    def pair(self, command, address=None):
        """b serves, and a is its client."""
        return run_pair(self.b, command, self.a, f"{command} {address or self.b.ipv4}")


@pytest.fixture(scope="module")
def lab(programs, test_programs):
    with Daemon(programs, ["--vm", "a", "--vm", "b"]) as daemon:
        started = Lab(daemon, test_programs)
        try:
            started.prepare(started.a, started.b)
            yield started
        finally:
            started.a.kill()
            started.b.kill()


def test_the_driver_sees_the_advertised_device(lab):
    report = " ".join(lab.a.run("ibv_devinfo -v").split())
    for fact in ("PORT_ACTIVE", "active_mtu: 4096", "max_qp: 32770", "max_sge: 16", "max_qp_rd_atom: 128",
                 "max_mr_size: 0x40000000", "::ffff:192.0.2.1, RoCE v2", "2001:db8::1, RoCE v2"):
        assert fact in report


def test_guests_ping_each_other(lab):
    assert "2 received" in lab.a.run(f"ping -c 2 -i 0.2 -s 8000 {lab.b.ipv4}")
    assert "2 received" in lab.a.run(f"ping -c 2 -i 0.2 {lab.b.ipv6}")


@pytest.mark.parametrize("tool, size", [
    ("ib_write_bw", 65536), ("ib_read_bw", 65536), ("ib_send_bw", 65536), ("ib_send_bw -c UD", 4096),
    ("ib_atomic_bw", 8), ("ib_write_bw -R", 65536),
    ("ib_write_lat", 2), ("ib_read_lat", 2), ("ib_send_lat", 2), ("ib_send_lat -c UD", 2), ("ib_atomic_lat", 8),
])
def test_perftest(lab, full, tool, size):
    count = 1000 if full else 200
    before = lab.daemon.counters("b")
    assert perftest.rows(lab.pair(f"{tool} -F -x 1 -n {count}")[1]) == [(size, count)]
    after = lab.daemon.counters("b")
    assert sum(after[key] - before[key] for key in ("rx_bytes", "tx_bytes")) > size * count


def test_completion_events_outlast_the_notification_ring(lab):
    for output in lab.pair("ibv_rc_pingpong -g 1 -e -n 5000"):
        assert "5000 iters" in output


def test_a_shared_receive_queue(lab):
    for output in lab.pair("ibv_srq_pingpong -g 1 -n 200"):
        assert "200 iters" in output


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_rping_connects_through_the_guests_own_cm(lab, family):
    command = f"rping -v -V -S 65000 -C 5 -a {getattr(lab.b, family)}"
    _, client = run_pair(lab.b, f"{command} -s", lab.a, f"{command} -c")
    assert client.count("ping data: rdma-ping-") == 5


@pytest.mark.parametrize("types, gid_index", [("rc,ud", 1), ("rc", 2), ("rc,ud", 0)],
                         ids=["ipv4", "ipv6", "link-local"])
def test_every_byte_of_every_opcode(lab, types, gid_index):
    for output in lab.pair(f"verbs-check {types} {gid_index} 18600"):
        assert "rc: 48 operations, every byte right" in output
        assert ("ud: 12 operations, every byte right" in output) == ("ud" in types)


def test_errors_flushes_and_srq_events(lab):
    assert "are right" in lab.a.run("verbs-edges 1")


def test_the_gid_table_follows_addresses_under_traffic(lab):
    command = "rping -v -V -S 65000 -C 100000000 -a 192.0.2.2"
    with lab.b.serve(f"{command} -s >/dev/null"), lab.a.start(f"exec {command} -c >/dev/null") as pinging:
        for number in range(1, 4):
            lab.a.run(f"ip address add 198.51.100.{number}/24 dev eth0")
            lab.a.run(f"until ibv_devinfo -v | grep -q 'GID\\[  3\\].*198.51.100.{number},'; do sleep 0.1; done")
            assert "are right" in lab.a.run("verbs-edges 3")
            lab.a.run(f"ip address del 198.51.100.{number}/24 dev eth0")
            lab.a.run("while ibv_devinfo -v | grep -q 198.51.100; do sleep 0.1; done")
        before = lab.daemon.counters("a")["rx_bytes"]
        wait_until(lambda: lab.daemon.counters("a")["rx_bytes"] > before + (1 << 20), "rping to go on")
        assert not pinging.finished()


@pytest.mark.parametrize("upset", ["reload", "reboot"] + ["remove"] * FULL)
def test_one_guests_life_cycle_leaves_the_other_alone(lab, upset):
    busy = "ib_write_bw -F -x 1 -n 100000000 -t 2 -p 18701"
    local = "sh -c 'while [ ! -e /tmp/stop ]; do verbs-edges 1 || exit; sleep 1; done; rm /tmp/stop'"
    with lab.a.start(local) as bystander:
        if upset == "reload":
            lab.b.run("modprobe -r vmw_pvrdma; ip address flush dev eth0 scope global")
        else:
            before = lab.daemon.counters("b")["rx_bytes"]
            lab.b.serve(busy)
            lab.b.start(f"exec {busy} {lab.b.ipv4}")
            wait_until(lambda: lab.daemon.counters("b")["rx_bytes"] > before + (1 << 20), "the transfer", 60)
        if upset == "reboot":
            lab.b.reboot()
        elif upset == "remove":
            lab.daemon.tool("vm", "remove", "b")
            lab.b.kill()
            lab.daemon.tool("vm", "add", "b")
            lab.b = PvrdmaGuest(lab.image, lab.daemon, "b", 2)
        wait_until(lambda: not any(lab.daemon.counters("b")[kind] for kind in ("qps", "cqs", "mrs")), "a clean device")
        lab.prepare(lab.b)
        lab.a.run("touch /tmp/stop")
        assert "are right" in bystander.wait()
    assert "every byte right" in lab.pair("verbs-check rc 1 18600")[0]


def test_a_commands_error_reaches_the_guest(lab):
    lab.a.run(f"ip address add {lab.b.ipv4}/32 dev eth0")
    wait_until(lambda: "a: adding a GID: 192.0.2.2 belongs to b" in lab.daemon.log(), "the GID to be refused")
    assert lab.b.ipv4 not in lab.a.run(f"ibv_devinfo -v; ip address del {lab.b.ipv4}/32 dev eth0")


def test_a_guest_killed_in_mid_transfer_boots_again_and_works(lab):
    endless = "ib_write_bw -F -x 1 -n 100000000 -p 18700"
    before = lab.daemon.counters("b")["rx_bytes"]
    lab.b.serve(endless)
    writer = lab.a.start(f"{endless} {lab.b.ipv4}")
    wait_until(lambda: lab.daemon.counters("b")["rx_bytes"] > before + (20 << 20), "the transfer to start", 60)
    lab.b.kill()
    wait_until(writer.finished, "the writer to notice", 60)
    assert "Failed status 12" in writer.output()
    assert lab.daemon.counters("b")["qps"] == 0

    lab.b = PvrdmaGuest(lab.image, lab.daemon, "b", 2)
    lab.prepare(lab.b)
    assert "every byte right" in lab.pair("verbs-check rc 1 18600")[0]
