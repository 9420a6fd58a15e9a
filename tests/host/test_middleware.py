"""UCX, libfabric and Open MPI. The daemon's counters show that the bytes went through the device."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from vmlab.daemon import Daemon
from vmlab.host import Host, Namespace

pytestmark = pytest.mark.usefixtures("nothing_to_explain")

UCX = "env UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=pvroce0:1"


@contextlib.contextmanager
def moving_at_least(host, size):
    before = host.daemon.counters("pvroce0")["rx_bytes"]
    yield
    assert host.daemon.counters("pvroce0")["rx_bytes"] - before > size


def test_ucx(host):
    with moving_at_least(host, 200 * 65536):
        client = f"{UCX} ucx_perftest 127.0.0.1 -t tag_bw -s 65536 -n 200 -w 10"
        assert "Final:" in host.run_pair(f"{UCX} ucx_perftest", client)[1]


def test_libfabric(home, cell):
    path, memory = cell
    # The verbs provider passes over loopback interfaces.
    veth = "ip link add v0 up type veth peer v1 && ip link set v1 up && ip address add 192.0.2.1/24 dev v0"
    with (Namespace(setup=veth) as namespace,
          Daemon(home / "prefix/bin", [], home / "fabric", namespace.launcher) as daemon):
        host = Host(namespace, daemon, memory, path=path)
        with moving_at_least(host, 2 * 100 * 65536):
            command = "fi_pingpong -p verbs -e msg -c -S 65536 -I 100"
            assert "64k     100     =100" in host.run_pair(command, f"{command} 192.0.2.1")[1]


def test_open_mpi(host, home):
    source = Path(__file__).parent.parent / "programs/all_reduce.c"
    subprocess.run(["/usr/bin/mpicc", "-Wall", "-Wextra", "-Werror", source, "-o", home / "all-reduce"], check=True)
    with moving_at_least(host, 2 << 20):
        output = host.run(f"{UCX} mpirun -n 2 --oversubscribe --bind-to none --mca pml ucx --mca pml_ucx_tls any "
                          "--mca pml_ucx_devices any --mca btl self ./all-reduce")
    assert "rank 0 of 2: 0 wrong" in output
    assert "rank 1 of 2: 0 wrong" in output
