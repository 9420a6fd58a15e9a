"""Good and bad vfio-user messages, over the real socket."""

import os
import socket
import struct

import pytest

from support import resources
from support import vfio_client as vfio
from support.vfio_client import Client, Refused
from vmlab.daemon import wait_until


@pytest.fixture
def client(daemon):
    """Afterwards the other VM still works, and the daemon holds no more than before."""
    with Client(daemon, "b") as bystander:
        bystander.share_ram()
        bystander.boot()
        before = resources.settled_handles(daemon)
        with Client(daemon) as connected:
            yield connected
        assert bystander.create_pd() == 1
        wait_until(lambda: resources.handles(daemon.process.pid) == before, "the daemon to let go")


def errors(daemon):
    return daemon.counters("a")["errors"]


def test_the_function_is_a_pvrdma_with_three_bars_and_three_vectors(client):
    assert client.read(vfio.CONFIG, 0) == 0x0820_15ad
    sizes = [struct.unpack("<IIIIQQ", client.call(vfio.REGION_INFO, struct.pack("<IIIIQQ", 32, 0, index, 0, 0, 0)))[4]
             for index in range(9)]
    assert sizes == [8192, 4096, 4 << 20, 0, 0, 0, 0, 256, 0]
    client.write(vfio.CONFIG, 0x18, 0xffffffff)
    assert client.read(vfio.CONFIG, 0x18) == 0xffc00000
    assert struct.unpack("<IIII", client.call(vfio.IRQ_INFO, struct.pack("<IIII", 16, 0, 2, 0)))[3] == 3


def test_a_response_raises_its_vector(client):
    vector = os.eventfd(0)
    client.call(vfio.SET_IRQS, struct.pack("<5I", 20, 4 | 32, 2, 0, 1), [vector])
    client.share_ram()
    client.boot()
    client.create_pd()
    assert os.eventfd_read(vector) == 1
    os.close(vector)


def test_access_before_setup_and_after_reset_is_harmless(daemon, client):
    client.share_ram()
    for rounds in (1, 2):
        with pytest.raises(Refused, match="ENODEV"):
            client.create_pd()
        for offset in (0, 4, 8):
            client.write(vfio.DOORBELLS, offset, 0xe000_0001)
        assert errors(daemon) == {"device_not_ready": 4 * rounds}
        client.boot()
        assert client.create_pd() == 1
        client.call(vfio.RESET)


def test_every_bar_offset_reads_a_defined_value_at_every_width(daemon, client):
    mac = int.from_bytes(bytes.fromhex(daemon.counters("a")["mac"].replace(":", "")), "little")
    registers = {0x00: 20, 0x1c: 0xffffffff, 0x20: mac & 0xffffffff, 0x24: mac >> 32}
    for width in (1, 2, 4, 8):
        for offset in range(0, 4096 - width + 1):
            assert client.read(vfio.REGISTERS, offset, width) == (registers.get(offset, 0) if width == 4 else 0)
        for region, size in ((vfio.MSIX, 8192), (vfio.DOORBELLS, 4 << 20)):
            assert not any(client.read(region, offset, width) for offset in (0, 1, 4, 8, 4096, size - width))
            with pytest.raises(Refused, match="EINVAL"):
                client.read(region, size - width + 1, width)
    assert not any(client.read(vfio.DOORBELLS, offset, 4096) for offset in range(0, 4 << 20, 4096))
    client.share_ram()
    client.boot()
    assert client.create_pd() == 1


@pytest.mark.parametrize("command, payload, error", [
    (vfio.VERSION, struct.pack("<HH", 0, 1), "EINVAL"),
    (vfio.DMA_MAP, b"short", "EINVAL"),
    (vfio.DMA_MAP, struct.pack("<IIQQQ", 32, 3, 0, 2**64 - 4096, 8192), "EINVAL"),
    (vfio.DMA_MAP, struct.pack("<IIQQQ", 32, 7, 0, 0, 4096), "EINVAL"),
    (vfio.DMA_UNMAP, struct.pack("<IIQQ", 24, 0, 0, 4096), "ENOENT"),
    (vfio.REGION_INFO, struct.pack("<IIIIQQ", 32, 0, 9, 0, 0, 0), "EINVAL"),
    (vfio.REGION_INFO, struct.pack("<IIIIQQ", 8, 0, 0, 0, 0, 0), "EINVAL"),
    (vfio.SET_IRQS, struct.pack("<5I", 20, 4 | 32, 2, 2, 2), "EINVAL"),
    (vfio.SET_IRQS, struct.pack("<5I", 20, 4 | 32, 2, 2**32 - 1, 2), "EINVAL"),
    (vfio.READ, struct.pack("<QII", 2**64 - 2, vfio.CONFIG, 4), "EINVAL"),
    (vfio.READ, struct.pack("<QII", 0, vfio.DOORBELLS, 1 << 20), "EINVAL"),
    (vfio.WRITE, struct.pack("<QII", 0, vfio.CONFIG, 8) + b"abcd", "EINVAL"),
    (99, b"", "ENOTSUP|EOPNOTSUPP"),
])
def test_a_bad_message_is_refused_and_counted(daemon, client, command, payload, error):
    with pytest.raises(Refused, match=error):
        client.call(command, payload)
    assert errors(daemon) == {"bad_vfio_message": 1}
    assert client.read(vfio.REGISTERS, 0) == 20


@pytest.mark.parametrize("size", [0, 15, 1 << 20, 2**32 - 1])
def test_an_impossible_size_closes_the_connection(daemon, client, size):
    client.send(vfio.DEVICE_INFO, size=size, fds=[0])
    assert client.is_hung_up()
    assert errors(daemon) == {"bad_vfio_message": 1}


def test_a_failed_map_keeps_no_descriptor(daemon, client):
    client.share_ram()
    before = resources.settled_handles(daemon)
    small = os.memfd_create("small")
    for address, count, error in ((4096, 1, "EEXIST"), (1 << 30, 1, "EINVAL"), (1 << 30, 5, "EINVAL")):
        with pytest.raises(Refused, match=error):
            client.map(address, 8192, [small] * count)
    os.close(small)
    wait_until(lambda: resources.handles(daemon.process.pid) == before, "the daemon to close them")


def test_a_client_can_die_at_any_point_and_come_back_with_other_ram(daemon, client):
    client.socket.shutdown(socket.SHUT_RDWR)
    for attempt in range(100):
        with Client(daemon) as again:
            again.share_ram(base=attempt % 7 << 30)
            again.boot()
            assert again.create_pd() == 1
            if attempt % 2:
                again.send(vfio.WRITE, b"half", size=36)
            else:
                again.send(vfio.WRITE, struct.pack("<QIII", 0x10, vfio.REGISTERS, 4, 0))


def test_a_vfio_reset_clears_the_device_as_the_register_does(daemon, client):
    client.share_ram()
    for reset in (lambda: client.call(vfio.RESET), lambda: client.write(vfio.REGISTERS, 0x0c, 2)):
        client.boot()
        assert client.create_pd() == 1
        client.create_dma_mr()
        reset()
        client.ram[3 * 4096:4 * 4096] = b"\xca" * 4096
        with pytest.raises(Refused, match="ENODEV"):
            client.create_pd()
        assert client.ram[3 * 4096:4 * 4096] == b"\xca" * 4096
        assert [daemon.counters("a")[kind] for kind in ("clients", "mrs")] == [0, 0]


def test_a_second_client_is_turned_away(daemon, client):
    with Client(daemon, negotiate=False) as second:
        assert second.is_hung_up()
    assert client.read(vfio.REGISTERS, 0) == 20
    daemon.await_log("give each VM its own --vm")


def test_unshared_ram_is_explained(daemon, client):
    client.map(0, vfio.RAM_SIZE)
    client.write(vfio.REGISTERS, 0x04, 4096)
    client.write(vfio.REGISTERS, 0x08, 0)
    assert errors(daemon) == {"unshared_ram": 1}
    daemon.await_log("memory-backend-memfd with share=on")
    assert daemon.log().count("memory-backend-memfd with share=on") == 1


def test_posted_writes_are_explained_once(daemon, client):
    for _ in range(3):
        client.send(vfio.WRITE, struct.pack("<QIII", 0x04, vfio.REGISTERS, 4, 0), flags=vfio.NO_REPLY)
    assert client.read(vfio.REGISTERS, 0) == 20
    daemon.await_log('"x-no-posted-writes":true')
    assert daemon.log().count('"x-no-posted-writes":true') == 1
