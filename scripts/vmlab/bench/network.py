"""Two machines on one link, as two namespaces on a veth pair, against kernel TCP on that link."""

import json
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..daemon import Daemon, wait_until
from ..host import Host
from ..machines import Site, two_sites
from ..pairs import run_pair
from . import tools
from .results import Contender, Figures, Results

ROUNDS = 5
LARGE = 65536
# The path MTU for each of the link's.
MTUS = {1500: 1024, 9000: 4096}
UPLINKS = {"--udp": ["--udp"], "--netdev": ["--netdev", "wire"]}


@dataclass
class Link:
    server: Site
    client: Site
    mtu: int
    programs: Path
    test_programs: Path

    def tcp(self) -> Figures:
        rate, _ = tools.tcp(self.server.namespace, LARGE, self.client.namespace, self.server.ipv4)
        figures = {f"TCP, MTU {self.mtu}, Gb/s": rate}
        if self.mtu == 1500:
            figures["TCP, us"] = tools.tcp(self.server.namespace, 2, self.client.namespace, self.server.ipv4)[1]
        return figures

    def floor(self, memory: str) -> Figures:
        command = f"{self.test_programs}/udp-floor {{}} {self.server.ipv4} {MTUS[self.mtu]} {memory} 0.4"
        with tools.start_peer(self.server.namespace, command.format("receive")) as receiver:
            wait_until(receiver.output, "the floor's receiver")
            with tools.start_peer(self.client.namespace, command.format("send")) as sender:
                sender.wait()
            return {f"UDP floor, {memory}, MTU {self.mtu}, Gb/s": float(receiver.wait().split()[1])}

    def through(self, uplink: str) -> Figures:
        with (Daemon(self.programs, UPLINKS[uplink], launcher=self.server.namespace.launcher) as one,
              Daemon(self.programs, UPLINKS[uplink], launcher=self.client.namespace.launcher) as other):
            server, client = Host(self.server.namespace, one), Host(self.client.namespace, other)

            def perftest(command: str) -> list[float]:
                return tools.perftest_row(run_pair(server, command, client, f"{command} {self.server.ipv4}")[1])

            def bandwidth(verb: str) -> float:
                command = tools.at_lowest_priority(f"ib_{verb}_bw -F -N -s {LARGE} -n 12000")
                return perftest(command)[4] * LARGE * 8e-3

            figures = {f"{uplink}, {verb}, MTU {self.mtu}, Gb/s": bandwidth(verb)
                       for verb in (("write", "send", "read") if uplink == "--udp" else ("write",))}
            figures[f"{uplink}, checked, MTU {self.mtu}, Gb/s"] = tools.checked_stream(
                server, client, self.test_programs / "verbs-load", LARGE, self.server.ipv4)
            if uplink == "--udp" and self.mtu == 1500:
                figures["--udp, ib_send_lat -e, us"] = perftest("ib_send_lat -F -e -n 5000")[4]
            if uplink == "--udp":
                server.memory = client.memory = "map"
                figures[f"--udp, write, map, MTU {self.mtu}, Gb/s"] = bandwidth("write")
            return figures

    def contenders(self) -> list[Contender]:
        return [self.tcp, partial(self.floor, "copy"), partial(self.floor, "map"),
                *(partial(self.through, uplink) for uplink in UPLINKS)]


def long_link(programs: Path, mtu: int) -> Figures:
    command = [f"{programs}/pvroce-bench", "--round-trip=1", "--link=10", f"--mtu={mtu}", "--json"]
    rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)["long_link"]
    return {f"simulated, {row['verb']}, path MTU {mtu}, {row['loss_percent']:g}% loss, share": row["goodput"]
            for row in rows}


def measure(results: Results, programs: Path, load: Path) -> None:
    for mtu, path_mtu in MTUS.items():
        with two_sites(mtu) as (server, client, _):
            results.interleave(Link(server, client, mtu, programs, load.parent).contenders(), ROUNDS)
        tcp = f"TCP, MTU {mtu}, Gb/s"
        for verb in "write", "send":
            results.compare(f"--udp, {verb}, MTU {mtu}, Gb/s", tcp, ">= 0.5")
            results.compare(f"--udp, {verb}, MTU {mtu}, Gb/s", f"UDP floor, copy, MTU {mtu}, Gb/s", ">= 0.7")
        results.compare(f"--udp, write, map, MTU {mtu}, Gb/s", f"UDP floor, map, MTU {mtu}, Gb/s")
        results.compare(f"--netdev, write, MTU {mtu}, Gb/s", tcp, ">= 0.25")
        results.add({**long_link(programs, path_mtu), "the whole link, share": 1})
        for loss, target in ("0", ">= 0.9"), ("0.01", ">= 0.6"):
            results.compare(f"simulated, write, path MTU {path_mtu}, {loss}% loss, share", "the whole link, share",
                            target)
    results.compare("--udp, ib_send_lat -e, us", "TCP, us", "<= 3")
