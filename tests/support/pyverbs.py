"""Runs rdma-core's own test suite."""

import gzip
import re


def unpack(shipped, folder, home):
    """Debian ships the suite partly gzipped. `folder` has to be named `tests`, and `home` is first on the PATH."""
    folder.mkdir()
    # Newer suites ask iproute2 for the kernel's devices, and fail on a kernel without RDMA. It would list none of ours.
    (home / "rdma").write_text("#!/bin/sh\necho '[]'\n")
    (home / "rdma").chmod(0o755)
    for source in shipped.iterdir():
        if source.is_file():
            text = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
            (folder / source.name.removesuffix(".gz")).write_bytes(text)


def run(host, python, folder, names):
    """Fails if any test does. Gives the names of those that passed, and so not of those that were skipped."""
    report = host.run(f"{python} -B {folder}/run_tests.py --dev pvroce0 --gid 0 -v {' '.join(names)}", 600)
    # An explanation of a mistake that a test makes on purpose can arrive in the middle of any line.
    report = re.sub(r"pvroce: .*\n", "", report)
    assert re.search(r"^OK\b", report, re.MULTILINE)
    parts = re.split(r"^test_\w+ \(tests\.([\w.]+)\)", report.rpartition("\n\n-----")[0], flags=re.MULTILINE)
    return {name for name, outcome in zip(parts[1::2], parts[2::2]) if re.search(r"(\.\.\. |\n)ok$", outcome)}
