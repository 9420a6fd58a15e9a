"""One run of each measuring program, on loopback in a namespace."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any, Optional

from ..daemon import wait_until
from ..demo import results
from ..host import Host, Namespace, Program

EMBEDDED_EAL = "--no-huge --no-shconf --no-telemetry"


def pvroce_bench(programs: Path, options: str, path: str = "wire") -> Any:
    command = [str(programs / "pvroce-bench"), *options.split(), f"--path={path}", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


def at_lowest_priority(command: str) -> str:
    """For perftest, which spins, when both CPUs are the poll cores'. More arguments may follow the result."""
    # Where sessions are scheduled as groups, its own must yield too, which the kernel allows only ten times a second.
    return ("sh -c 'until [ ! -e /proc/self/autogroup ] || echo 19 >/proc/self/autogroup; do sleep 0.1; done "
            f"2>/dev/null; exec nice -n 19 chrt --idle 0 {command} \"$@\"' -")


def perftest_row(output: str) -> list[float]:
    return [float(word) for word in results(output).splitlines()[1].split()]


def iterations(size: int, most: int, total_bytes: int) -> int:
    return min(most, total_bytes // size)


def write_bandwidth(host: Host, size: int) -> float:
    """In Gb/s, from the message rate, which perftest prints with more digits."""
    command = f"ib_write_bw -F -N -s {size} -n {iterations(size, 2_000_000, 2 << 30)}"
    return perftest_row(host.run_pair(command, f"{command} 127.0.0.1")[1])[4] * size * 8e-3


def write_latency(host: Host, size: int) -> float:
    command = f"ib_write_lat -F -s {size}"
    return perftest_row(host.run_pair(command, f"{command} 127.0.0.1")[1])[4]


def checked_stream(server: Host, client: Host, program: Path, size: int, address: str = "127.0.0.1") -> float:
    """In Gb/s, counting each message once though it goes both ways. It raises at a wrong byte."""
    def command(host: Host, own_address: str) -> str:
        return f"{program} stream {size} 0.3 {host.gid_index(own_address)} 18600"

    client_address = address if client is server else address.rpartition(".")[0] + ".2"
    with server.serve(command(server, address)) as serving:
        rate = float(client.run(f"{command(client, client_address)} {address}"))
        serving.wait()
    return rate * size * 8e-9


def start_peer(namespace: Namespace, command: str) -> Program:
    """Starts a command that has no RDMA device."""
    return Program([*namespace.launcher, "sh", "-c", command], {"PATH": "/usr/bin:/bin"}, Path("/"))


def _peer_pair(namespace: Namespace, serve: str, connect: str, clients: Optional[Namespace] = None) -> str:
    with start_peer(namespace, serve):
        wait_until(namespace.has_tcp_listener, "a peer's server")
        with start_peer(clients or namespace, connect) as client:
            return client.wait(120)


def tcp(namespace: Namespace, size: int, clients: Optional[Namespace] = None,
        address: str = "127.0.0.1") -> tuple[float, float]:
    """Gb/s, and one way in microseconds."""
    output = _peer_pair(namespace, "qperf", f"qperf {address} -uu -t 1 -m {size} tcp_bw tcp_lat", clients)
    bytes_per_second, nanoseconds = re.findall(r"= +(\d+)", output)
    return int(bytes_per_second) * 8e-9, int(nanoseconds) / 1000


def ucx_row(namespace: Namespace, transports: str, test: str, size: int, count: int) -> list[str]:
    tool = f"UCX_TLS={transports} UCX_NET_DEVICES=lo UCX_LOG_LEVEL=error ucx_perftest"
    output = _peer_pair(namespace, tool, f"{tool} 127.0.0.1 -t {test} -s {size} -n {count} -w {count // 10}")
    return next(line for line in output.splitlines() if line.startswith("Final:")).split()


def ucx(namespace: Namespace, transports: str, size: int) -> tuple[float, float]:
    """Gb/s, and the median one way in microseconds."""
    def run(test: str, count: int) -> list[str]:
        return ucx_row(namespace, transports, test, size, count)

    most = 100_000 if transports == "tcp" else 2_000_000
    rate = float(run("tag_bw", iterations(size, most, 1 << 30))[8])
    return rate * size * 8e-9, float(run("tag_lat", iterations(size, 10_000, 1 << 28))[2])
