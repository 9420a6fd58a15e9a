"""The stock driver on an offloaded device: a guest of the guest that has the card. Its peers are host programs."""

import hashlib
import json
import random
import shlex
import shutil

import pytest

from support.mode import FULL
from vmlab.daemon import Daemon
from vmlab.guest import CardGuest, NestedGuest, guest_image
from vmlab.host import Host, Namespace

# It takes too long for CI.
__test__ = FULL

PEER = "192.0.2.130"
TIMEOUT = 2400


@pytest.fixture(scope="module")
def lab(programs, test_programs):
    image = guest_image()
    devices = ["-m", "2G", "-smp", "2", "-netdev", "tap,id=wire,ifname=wire,script=no,downscript=no",
               "-device", "virtio-net-pci,netdev=wire,romfile=",
               "-drive", f"file={image / 'disk'},format=raw,if=virtio,readonly=on"]
    with (Namespace(privileged=True, setup="ip tuntap add name wire mode tap && ip link set wire mtu 9000 up") as space,
          CardGuest(image, programs.parent, devices, space.launcher) as card,
          Daemon(programs, ["--netdev", "wire"], launcher=space.launcher) as outside):
        card.bring_up()
        daemon = card.start_daemon("--tap roce0 --vm inner,backend=verbs:rxe0,manage-addresses=192.0.2.0/24")
        # The nested guest's TCP has a subnet of its own, and is routed.
        card.run("ip address add 198.51.100.1/24 dev roce0; echo 1 >/proc/sys/net/ipv4/ip_forward")
        space.run(f"ip address add {PEER}/24 dev wire; ip address add 203.0.113.1/32 dev wire;"
                  "ip route add 198.51.100.0/24 via 192.0.2.129 onlink dev wire")
        card.run(f"ip route add 203.0.113.1 via {PEER}")
        with NestedGuest(image, card, shlex.split(card.run("hosted pvroce qemu-args inner --ram 384M"))) as nested:
            shutil.copy(test_programs / "verbs-check", nested.share)
            nested.run("""
                modprobe vmxnet3
                modprobe -a vmw_pvrdma rdma_ucm 9pnet_rdma
                await_gid() { until grep -qs v2 /sys/class/infiniband/*/ports/1/gid_attrs/types/$1; do sleep 1; done; }
                ip link set eth0 mtu 9000 up
                await_gid 0
                ip address add 192.0.2.11/24 dev eth0
                await_gid 1
                ip address add 198.51.100.11/24 dev eth0
                ip route add 203.0.113.1 via 198.51.100.1 mtu 1500
            """, TIMEOUT)
            yield nested, Host(space, outside), card
        assert not daemon.finished(), daemon.output()


def counters_in(card):
    return json.loads(card.run("hosted pvroce stat --json"))["devices"][1]


def test_every_byte_of_every_opcode(lab, test_programs):
    nested, host, card = lab
    with host.serve(f"{test_programs}/verbs-check rc,ud {host.gid_index(PEER)} 18600") as server:
        for output in nested.run("verbs-check rc,ud 1 18600 203.0.113.1", TIMEOUT), server.wait():
            assert "rc: 48 operations, every byte right" in output
            assert "ud: 12 operations, every byte right" in output
    counters = counters_in(card)
    assert counters["offload"]["posted_sends"] >= 48 + 12
    assert counters["completions"] >= 30 and counters["tx_packets"] == 0


def test_rping(lab):
    nested, host, card = lab
    command = f"rping -v -V -C 3 -S 65000 -a {PEER}"
    with host.serve(f"{command} -s") as server:
        assert nested.run(f"{command} -c", TIMEOUT).count("ping data") == 3
        server.wait()
    counters = counters_in(card)["offload"]
    assert counters["posted_receives"] >= 6 and counters["mads_sent"] >= 2 and counters["mads_received"] >= 1


def test_9p(lab, programs, tmp_path):
    nested, host, _ = lab
    data = random.Random(9).randbytes(1 << 20)
    (tmp_path / "data").write_bytes(data)
    with host.serve(f"{programs}/pvroce-9p --export {tmp_path} --listen {PEER}"):
        assert hashlib.sha256(data).hexdigest() in nested.run(f"""
            mkdir /9p
            mount -t 9p -o trans=rdma,port=5640,version=9p2000.L,msize=65536 {PEER} /9p
            sha256sum /9p/data
            umount /9p
        """, TIMEOUT)
