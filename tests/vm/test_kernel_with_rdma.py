"""Host programs where the kernel has RDMA modules but /dev lacks their nodes, as in a container."""

import errno

import pytest

from support.mode import FULL
from vmlab.daemon import wait_until
from vmlab.guest import HostedGuest, guest_image

# It takes too long for CI.
__test__ = FULL

TIMEOUT = 300
LISTING = "hosted pvroce run -- ls /sys/class/infiniband"


@pytest.fixture(scope="module")
def guest(programs):
    with HostedGuest(guest_image(), programs.parent, ["-m", "1G"]) as started:
        started.mount_host()
        started.run("modprobe rdma_ucm; test -c /dev/infiniband/rdma_cm; rm /dev/infiniband/rdma_cm", TIMEOUT)
        with started.start("exec hosted pvroced") as daemon:
            wait_until(lambda: "serving" in daemon.output() or daemon.finished(), "the guest's daemon", TIMEOUT)
            yield started


@pytest.mark.parametrize("prepare", ["mkdir -p /dev/infiniband", "rm -rf /dev/infiniband"], ids=["empty", "absent"])
def test_rping(guest, prepare):
    guest.run(f"{prepare}; test -z \"$(ls /dev/infiniband 2>/dev/null)\"; test -e /sys/class/misc/rdma_cm")
    command = "hosted pvroce run -- rping -v -V -C 5 -a 127.0.0.1"
    with guest.start(f"exec {command} -s") as server:
        listening = "hosted pvroce stat --prometheus | grep -c 'cm_listeners{.*} [1-9]' || true"
        wait_until(lambda: server.finished() or int(guest.run(listening, TIMEOUT)), "the server", TIMEOUT)
        assert not server.finished(), server.output()
        assert guest.run(f"{command} -c", TIMEOUT).count("ping data: rdma-ping-") == 5
        server.wait(TIMEOUT)


@pytest.fixture
def card(guest):
    """A real device, rxe0."""
    guest.run("modprobe -a dummy rdma_rxe; ip link add wire up type dummy; rdma link add rxe0 type rxe netdev wire")
    yield
    guest.run("rdma link delete rxe0; ip link delete wire")


def test_the_kernels_empty_class_folder_does_not_hide_our_device(guest):
    assert guest.run(f"test -d /sys/class/infiniband; {LISTING}", TIMEOUT).split() == ["pvroce0"]


def test_the_class_folder_lists_our_device_beside_the_kernels(guest, card):
    assert guest.run(LISTING, TIMEOUT).split() == ["pvroce0", "rxe0"]


def test_a_new_verb_on_a_real_device_is_left_to_libibverbs(guest, card):
    """A program that looks the verb up by name finds ours, even if this libibverbs is too old to have it."""
    (guest.share / "speeds.py").write_text("""if True:
        from ctypes import CDLL, POINTER, byref, c_uint64, c_void_p
        verbs = CDLL("libibverbs.so.1")
        verbs.ibv_get_device_list.restype = POINTER(c_void_p)
        verbs.ibv_open_device.restype = c_void_p
        for device in verbs.ibv_get_device_list(None)[:2]:
            context = c_void_p(verbs.ibv_open_device(c_void_p(device)))
            print(verbs.ibv_query_port_speed(context, 1, byref(c_uint64())))
    """)
    results = guest.run("hosted pvroce run -- python3 /share/speeds.py", TIMEOUT).split()
    assert results == ["0", str(errno.EOPNOTSUPP)]
