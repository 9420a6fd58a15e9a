"""The poll loop and host programs on the wire path, against the floors, kernel TCP and UCX."""

from functools import partial
from pathlib import Path

from ..daemon import Daemon
from ..host import Host, Namespace
from . import tools
from .results import ROUNDS, Contender, Figures, Results

SIZES = (2, 64, 1024, 8192, 65536, 1 << 20)
# The sizes that the targets name. The others are measured less often, for the plots.
TARGET_SIZES = (2, 64, 65536)
MODES = ("map", "copy")
UCX = {"UCX over TCP": "tcp", "UCX over shared memory": "sm,self"}
CONTENDERS = (*(f"--memory={mode}" for mode in MODES), "kernel TCP", *UCX)


def both(name: str, size: int, figures: tuple[float, float]) -> Figures:
    return {f"{name}, {size} B, Gb/s": figures[0], f"{name}, {size} B, us": figures[1]}


def poll_loop(programs: Path) -> Figures:
    figures: Figures = {}
    for row in tools.pvroce_bench(programs, "--repeat 1 --copy-floor")["results"]:
        size, name = row["size"], f"poll loop, {row['verb']}, {row['size']} B"
        figures[f"{name}, Gb/s"] = row["gigabits_per_second"]
        figures[f"{name}, checked, Gb/s"] = row["checked_messages_per_second"] * size * 8e-9
        for key, label in ("floor", "floor"), ("copy_floor", "copy floor"):
            label = f"{label}, {size} B, Gb/s"
            figures[label] = max(figures.get(label, 0), row[f"{key}_gigabits_per_second"])
    latency = tools.pvroce_bench(programs, "--repeat 1 --latency --size 2")["results"][0]["latency_microseconds"]
    return {**figures, "poll loop, 2 B, us": latency}


def at_size(hosts: list[Host], load: Path, size: int) -> Figures:
    figures: Figures = {}
    for host in hosts:
        name = f"--memory={host.memory}"
        figures |= both(name, size, (tools.write_bandwidth(host, size), tools.write_latency(host, size)))
        figures[f"{name}, {size} B, checked, Gb/s"] = tools.checked_stream(host, host, load, size)
    figures |= both("kernel TCP", size, tools.tcp(hosts[0].namespace, size))
    for name, transports in UCX.items():
        figures |= both(name, size, tools.ucx(hosts[0].namespace, transports, size))
    return figures


def measure(results: Results, programs: Path, load: Path) -> None:
    with Namespace(privileged=True) as namespace, Daemon(programs, launcher=namespace.launcher) as daemon:
        hosts = [Host(namespace, daemon, mode, path="wire") for mode in MODES]
        sweep: dict[int, Contender] = {size: partial(at_size, hosts, load, size) for size in SIZES}
        for number in range(ROUNDS):
            sizes = SIZES if number % 5 == 0 else TARGET_SIZES
            results.interleave([partial(poll_loop, programs), *(sweep[size] for size in sizes)], 1)

    large, small, latency = "65536 B, Gb/s", "64 B, Gb/s", "2 B, us"
    for verb in "write", "read", "send":
        results.compare(f"poll loop, {verb}, {large}", f"floor, {large}", ">= 0.65")
    results.compare(f"poll loop, write, {small}", f"floor, {small}", ">= 0.3")
    results.compare(f"--memory=map, {large}", f"floor, {large}", ">= 0.6")
    results.compare(f"--memory=map, {large}", f"kernel TCP, {large}", ">= 1.5")
    results.compare(f"--memory=copy, {large}", f"copy floor, {large}", ">= 0.75")
    results.compare(f"--memory=map, {small}", f"UCX over TCP, {small}", ">= 15")
    for mode in MODES:
        results.compare(f"--memory={mode}, {latency}", f"kernel TCP, {latency}", "<= 0.5")
    results.compare(f"poll loop, {latency}", f"UCX over TCP, {latency}", "<= 0.5")
    for kind in large, small, latency:
        results.compare(f"--memory=map, {kind}", f"UCX over shared memory, {kind}")
