"""The deployment that a real card needs: huge pages, a pinned core and a PCI device, all inside a guest."""

import re

import pytest
from scapy.layers.l2 import Dot1Q
from scapy.utils import rdpcap

from vmlab import perftest
from vmlab.daemon import Daemon, wait_until
from vmlab.guest import HostedGuest, guest_image
from vmlab.host import Host, Namespace
from vmlab.pairs import run_pair

CARD = "0000:00:05.0"


@pytest.fixture(scope="module")
def deployed(programs):
    card = ["-netdev", "tap,id=wire,ifname=wire,script=no,downscript=no",
            "-device", "virtio-net-pci,netdev=wire,addr=5,romfile="]
    with (Namespace(privileged=True, setup="ip tuntap add name wire mode tap && ip link set wire mtu 9000 up") as space,
          HostedGuest(guest_image(), programs.parent, ["-m", "1G", "-smp", "2", *card], space.launcher) as guest,
          Daemon(programs, ["--netdev", "wire"], launcher=space.launcher) as outside):
        space.run("ip address add 192.0.2.1/24 dev wire")
        # These are the steps in docs/networking.md.
        guest.run(f"""
            modprobe -a uio_pci_generic tun 8021q
            echo 128 >/proc/sys/vm/nr_hugepages
            mkdir -p /dev/hugepages
            mount -t hugetlbfs none /dev/hugepages
            device=/sys/bus/pci/devices/{CARD}
            echo uio_pci_generic >$device/driver_override
            echo {CARD} >$device/driver/unbind
            echo {CARD} >/sys/bus/pci/drivers_probe
        """)
        guest.mount_host()
        daemon = guest.start(f"exec hosted pvroced -l 1 -a {CARD} -- --tap roce0")
        wait_until(lambda: "serving" in daemon.output() or daemon.finished(), "the guest's daemon", 300)
        assert not daemon.finished(), daemon.output()
        guest.run("ip address add 192.0.2.2/24 dev roce0")
        yield guest, Host(space, outside)


def test_the_poll_thread_has_its_core_and_huge_pages(deployed):
    report = deployed[0].run("""
        process=/proc/$(pidof pvroced)
        for task in $process/task/*; do echo $(cat $task/comm) $(grep Cpus_allowed_list $task/status); done
        grep HugetlbPages $process/status
        readlink /sys/bus/pci/devices/*05.0/driver
    """)
    assert "pvroce-poll0 Cpus_allowed_list: 1\n" in report
    assert "pvroced Cpus_allowed_list: 0\n" in report
    assert int(re.search(r"HugetlbPages:\s+(\d+) kB", report)[1]) >= 16384
    assert "uio_pci_generic" in report


@pytest.mark.parametrize("tool, inside_serves", [("ib_write_bw", True), ("ib_read_bw", False), ("ib_send_bw", False)])
def test_perftest_passes_through_the_card(deployed, tool, inside_serves):
    guest, host = deployed
    before = host.daemon.status()["uplink"]
    inside = f"hosted pvroce run {tool} -F -x 1 -n 100"
    outside = f"{tool} -F -x {host.gid_index('192.0.2.1')} -n 100"
    output = (run_pair(guest, inside, host, f"{outside} 192.0.2.2") if inside_serves
              else run_pair(host, outside, guest, f"{inside} 192.0.2.1"))[1]
    assert perftest.rows(output) == [(65536, 100)]
    assert re.search(r"Mtu +: 4096", output)
    after = host.daemon.status()["uplink"]
    assert sum(after[key] - before[key] for key in ("rx_bytes", "tx_bytes")) > 65536 * 100


def test_a_vlan_interface_gives_tagged_gids(deployed, programs):
    guest, host = deployed
    guest.run("ip link add link roce0 name tagged up type vlan id 100; ip address add 198.51.100.2/24 dev tagged")
    host.daemon.stop()
    with Daemon(programs, ["--netdev", "wire", "--tap", "roce0", "--tap-vlan", "100"],
                launcher=host.namespace.launcher) as daemon:
        host.namespace.run("ip address add 198.51.100.1/24 dev roce0")
        command = "rping -v -V -C 3 -a 198.51.100.1"
        capture = daemon.folder.parent / "vlan.pcapng"
        server = Host(host.namespace, daemon, options=["--capture", str(capture)])
        output = run_pair(server, f"{command} -s", guest, f"hosted pvroce run {command} -c")[1]
        assert output.count("ping data") == 3
        assert {frame[Dot1Q].vlan for frame in rdpcap(str(capture))} == {100}
