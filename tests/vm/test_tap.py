"""A host program and a guest, joined by --tap."""

import re
import shutil

import pytest

from vmlab import perftest
from vmlab.daemon import Daemon, wait_until
from vmlab.guest import PvrdmaGuest, guest_image
from vmlab.host import Host, Namespace
from vmlab.pairs import run_pair

HOST, HOST6 = "192.0.2.100", "2001:db8::100"


def gids(host):
    return re.findall(r"GID\[ *(\d+)\]:\s+(\S+), RoCE v2", host.run("ibv_devinfo -v"))


@pytest.fixture(scope="module")
def joined(programs, test_programs):
    with (Namespace(privileged=True) as namespace,
          Daemon(programs, ["--vm", "a", "--tap", "roce0"], launcher=namespace.launcher) as daemon,
          PvrdmaGuest(guest_image(), daemon, "a", 1) as guest):
        host = Host(namespace, daemon)
        host.run(f"ip link set roce0 mtu 9000; ip address add {HOST}/24 dev roce0; "
                 f"ip address add {HOST6}/64 dev roce0 nodad")
        guest.bring_up().wait()
        for folder in (guest.share, daemon.folder.parent):
            shutil.copy(test_programs / "verbs-check", folder)
        yield host, guest


def exchange(joined, server, serve, connect):
    """Gives the client's output. In the commands, {gid} and {server} stand for each side's own values."""
    host, guest = joined
    gid = {host: host.gid_index(HOST), guest: 1}
    serving, client = (host, guest) if server == "host" else (guest, host)
    addresses = dict(zip(("server", "server6"), (HOST, HOST6) if server == "host" else (guest.ipv4, guest.ipv6)))
    return run_pair(serving, serve.format(gid=gid[serving], **addresses),
                    client, connect.format(gid=gid[client], **addresses))[1]


@pytest.mark.parametrize("server", ["host", "guest"])
class TestEachDirection:
    @pytest.mark.parametrize("address", ["{server}", "{server6}"], ids=["ipv4", "ipv6"])
    def test_rping(self, joined, server, address):
        command = f"rping -v -V -S 65000 -C 5 -a {address}"
        assert exchange(joined, server, f"{command} -s", f"{command} -c").count("ping data: rdma-ping-") == 5

    def test_write_bw(self, joined, server):
        command = "ib_write_bw -F -x {gid} -n 200"
        assert perftest.rows(exchange(joined, server, command, command + " {server}")) == [(65536, 200)]

    def test_datagrams_through_sidr(self, joined, server):
        assert "return status 0" in exchange(joined, server, "udaddy -b {server}", "udaddy -s {server}")

    def test_every_byte(self, joined, server):
        command = "verbs-check rc,ud {gid} 18600"
        assert exchange(joined, server, command, command + " {server}").count("every byte right") == 2


def test_the_gid_table_follows_the_taps_addresses(joined):
    host, guest = joined
    before = gids(host)
    assert sorted(address for _, address in before if not address.startswith("fe80")) == [HOST6, f"::ffff:{HOST}"]
    with host.start("exec stdbuf -oL ibv_asyncwatch") as watcher:
        wait_until(lambda: "async event FD" in watcher.output(), "the watcher")
        host.run(f"ip address add 198.51.100.1/24 dev roce0; ip address add {guest.ipv4}/32 dev roce0")
        wait_until(lambda: "IBV_EVENT_GID_CHANGE" in watcher.output(), "the event")
        assert gids(host) == [*before, ("3", "::ffff:198.51.100.1")]
    host.run(f"ip address del {guest.ipv4}/32 dev roce0; ip address del 198.51.100.1/24 dev roce0")
    wait_until(lambda: gids(host) == before, "the GID to go")
