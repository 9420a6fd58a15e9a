"""Many QPs, two poll cores, loss, and what objects and an idle daemon cost, on the wire path."""

import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ..daemon import Daemon, wait_until
from ..host import Host, Namespace
from . import tools
from .results import ROUNDS, Figures, Results

SPREAD = f"--size 4096 --memory {4096 * 4096}"
STREAMS = "--size 65536 --qps 2 --cqs 2 --depth 512 --nap"
LOADS = {
    "1 QP, 4 KiB over 16 MiB": SPREAD,
    "4,096 QPs, 4 KiB over 16 MiB": f"{SPREAD} --qps 4096 --depth 4",
    "1 QP, 4 KiB, alone": "--size 4096",
    "1 QP, 4 KiB, beside 30,000": "--size 4096 --idle-qps 30000",
    "2 CQs, 64 KiB, 1 core": f"-l 0 {tools.EMBEDDED_EAL} -- {STREAMS}",
    "2 CQs, 64 KiB, 2 cores": f"-l 0,1 {tools.EMBEDDED_EAL} -- {STREAMS}",
}
SETUPS = {"QPs": ("qps", 3000, 30_000), "MRs": ("mrs", 3000, 30_000),
          "bytes in one MR": ("register", 100 << 20, 1 << 30)}


def load_poll_loop(programs: Path, name: str) -> Figures:
    row = tools.pvroce_bench(programs, f"{LOADS[name]} --verb write --repeat 2")["results"][0]
    return {f"{name}, Gb/s": row["gigabits_per_second"],
            f"{name}, checked, Gb/s": row["checked_messages_per_second"] * row["size"] * 8e-9}


def side_by_side(programs: Path) -> Figures:
    """What the two CPUs give two programs that share nothing. They may be two threads of one core."""
    def on_cpu(cpu: int) -> float:
        options = f"-l {cpu} {tools.EMBEDDED_EAL} -- {STREAMS} --verb write --repeat 1 --seconds 0.5"
        return float(tools.pvroce_bench(programs, options)["results"][0]["gigabits_per_second"])

    with ThreadPoolExecutor() as pool:
        return {"2 separate programs, a CPU each, Gb/s": sum(pool.map(on_cpu, (0, 1)))}


def message_rate(name: str, programs: Path) -> Figures:
    row = tools.pvroce_bench(programs, "--verb write --size 64 --seconds 0.1")["results"][0]
    return {f"64 B WRITE, {name}, M/s": row["messages_per_second"] / 1e6}


def under_loss(programs: Path) -> Figures:
    rows = tools.pvroce_bench(programs, "--verb write,read --size 65536 --repeat 3 --fault drop=1%")["results"]
    return {f"{row['verb']} with 1% loss, share": row["share_kept_with_fault"] for row in rows}


def set_up(host: Host, load: Path) -> Figures:
    return {f"{count:,} {what}, {host.memory}, s": float(host.run(f"{load} {mode} {count}", 300))
            for what, (mode, *counts) in SETUPS.items() for count in counts
            if host.memory == "copy" or mode == "register"}


def cold_start(namespace: Namespace, programs: Path) -> Figures:
    with tempfile.TemporaryDirectory(prefix="pvroce-") as folder:
        start = time.monotonic()
        subprocess.run([*namespace.launcher, str(programs / "pvroce"), "run", "--", "true"],
                       env={**os.environ, "PVROCE_RUNTIME_DIR": folder}, check=True)
        seconds = time.monotonic() - start
        wait_until(lambda: not (Path(folder) / "infiniband").exists(), "the daemon to leave")
    return {"pvroce run -- true, cold, s": seconds}


def resident_kib(daemon: Daemon) -> int:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[0])


def idle_memory(namespace: Namespace, programs: Path, load: Path) -> Figures:
    count = 30_000
    with Daemon(programs, launcher=namespace.launcher) as daemon:
        at_start = resident_kib(daemon)
        with Host(namespace, daemon, path="wire").start(f"exec {load} hold {count}") as holder:
            wait_until(holder.output, "the QPs", 300)
            return {"the daemon at its start, MiB": at_start / 1024,
                    "an idle QP, KiB": (resident_kib(daemon) - at_start) / count}


def start_time(namespace: Namespace, daemon: Daemon, timer: Path) -> Figures:
    def measure_with(*launcher: str) -> float:
        return float(subprocess.check_output([*launcher, str(timer)], env=daemon.environment, timeout=60))

    return {"/bin/true, us": measure_with(*namespace.launcher),
            "/bin/true in a run, us": measure_with(*map(str, daemon.pvroce), "run", "--")}


def measure(results: Results, programs: Path, load: Path) -> None:
    loads = [partial(load_poll_loop, programs, name) for name in LOADS]
    results.interleave([*loads, partial(side_by_side, programs)], ROUNDS)
    names = [f"{name}, Gb/s" for name in LOADS]
    for alone, loaded, target in zip(names[::2], names[1::2], (">= 0.7", ">= 0.95", ">= 1.7")):
        results.compare(loaded, alone, target)
    results.compare("2 separate programs, a CPU each, Gb/s", names[-2])
    builds = {"with counters": programs, "without counters": programs.parents[1] / "uncounted/apps/pvroce-bench"}
    results.interleave((partial(message_rate, *build) for build in builds.items()), 3 * ROUNDS)
    results.compare("64 B WRITE, with counters, M/s", "64 B WRITE, without counters, M/s", ">= 0.97")
    results.add(under_loss(programs))
    for row in tools.pvroce_bench(programs, "--incast 64")["incast"]:
        results.add({f"incast at {row['link_gigabits']:g} Gb/s, {label}": row[key] for key, label in (
            ("busy", "busy share"), ("fairness", "fairness, share"), ("failed_qps", "failed QPs"))})

    with Namespace(privileged=True) as namespace:
        results.interleave([partial(cold_start, namespace, programs)], 3)
        results.add(idle_memory(namespace, programs, load))
        with Daemon(programs, launcher=namespace.launcher) as daemon:
            results.interleave([partial(start_time, namespace, daemon, load.parent / "start-time")], ROUNDS)
            results.compare("/bin/true in a run, us", "/bin/true, us", "<= 1.3")
            hosts = [Host(namespace, daemon, mode, path="wire") for mode in ("copy", "map")]
            results.interleave((partial(set_up, host, load) for host in hosts), 3)
    for what, (mode, few, many) in SETUPS.items():
        for memory in ("copy", "map") if mode == "register" else ("copy",):
            results.compare(f"{many:,} {what}, {memory}, s", f"{few:,} {what}, {memory}, s", "<= 12")
