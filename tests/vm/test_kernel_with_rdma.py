"""Host programs where the kernel has RDMA modules but /dev lacks their nodes, as in a container."""

import pytest

from support.mode import FULL
from vmlab.daemon import wait_until
from vmlab.guest import HostedGuest, guest_image

# It takes too long for CI.
__test__ = FULL

PATIENCE = 300


@pytest.fixture(scope="module")
def guest(programs):
    with HostedGuest(guest_image(), programs.parent, ["-m", "1G"]) as started:
        started.mount_host()
        started.run("modprobe rdma_ucm; test -c /dev/infiniband/rdma_cm; rm /dev/infiniband/rdma_cm", PATIENCE)
        with started.start("exec hosted pvroced") as daemon:
            wait_until(lambda: "serving" in daemon.output() or daemon.finished(), "the guest's daemon", PATIENCE)
            yield started


@pytest.mark.parametrize("prepare", ["mkdir -p /dev/infiniband", "rm -rf /dev/infiniband"], ids=["empty", "absent"])
def test_rping(guest, prepare):
    guest.run(f"{prepare}; test -z \"$(ls /dev/infiniband 2>/dev/null)\"; test -e /sys/class/misc/rdma_cm")
    command = "hosted pvroce run -- rping -v -V -C 5 -a 127.0.0.1"
    with guest.start(f"exec {command} -s") as server:
        listening = "hosted pvroce stat --prometheus | grep -c 'cm_listeners{.*} [1-9]' || true"
        wait_until(lambda: server.finished() or int(guest.run(listening, PATIENCE)), "the server", PATIENCE)
        assert not server.finished(), server.output()
        assert guest.run(f"{command} -c", PATIENCE).count("ping data: rdma-ping-") == 5
        server.wait(PATIENCE)


def test_the_class_folder_lists_our_device_beside_the_kernels(guest):
    listing = "hosted pvroce run -- ls /sys/class/infiniband"
    assert guest.run(f"test -d /sys/class/infiniband; {listing}", PATIENCE).split() == ["pvroce0"]
    guest.run("modprobe -a dummy rdma_rxe; ip link add wire up type dummy; rdma link add rxe0 type rxe netdev wire")
    assert guest.run(listing, PATIENCE).split() == ["pvroce0", "rxe0"]
