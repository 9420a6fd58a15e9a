"""Measures perftest under `pvroce run`, and a cold start."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .daemon import Daemon, wait_until
from .demo import results
from .host import Host, Namespace

REPEATS = 5
MODES = ("copy", "map")
# A label, the command, and the column of its report.
MEASURES = (
    ("ib_write_bw, 64 KiB, Gb/s", "ib_write_bw -F --report_gbits -n 10000", 3),
    ("ib_write_bw, 64 B, M/s", "ib_write_bw -F -s 64 -n 500000 -N", 4),
    ("ib_write_lat, typical, us", "ib_write_lat", 4),
)


def report(label: str, samples: list[float]) -> None:
    print(f"{label:<36}{statistics.median(samples):>10.2f}{min(samples):>10.2f}{max(samples):>10.2f}")


def cold_start(namespace: Namespace, programs: Path) -> float:
    with tempfile.TemporaryDirectory(prefix="pvroce-") as folder:
        start = time.monotonic()
        subprocess.run([*namespace.launcher, str(programs / "pvroce"), "run", "--", "true"],
                       env={**os.environ, "PVROCE_RUNTIME_DIR": folder}, check=True)
        seconds = time.monotonic() - start
        wait_until(lambda: not (Path(folder) / "infiniband").exists(), "the daemon to leave")
    return seconds


def main(programs: Path) -> None:
    print(f"\n{f'{REPEATS} runs each':<36}{'median':>10}{'lowest':>10}{'highest':>10}")
    with Namespace(privileged=True) as namespace:
        with Daemon(programs, launcher=namespace.launcher) as daemon:
            for label, command, column in MEASURES:
                samples: dict[str, list[float]] = {mode: [] for mode in MODES}
                for mode in MODES * REPEATS:
                    output = Host(namespace, daemon, mode).run_pair(command, f"{command} 127.0.0.1")[1]
                    samples[mode].append(float(results(output).splitlines()[1].split()[column]))
                for mode in MODES:
                    report(f"{label}, {mode}", samples[mode])
        report("pvroce run -- true, cold, s", [cold_start(namespace, programs) for _ in range(REPEATS)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
