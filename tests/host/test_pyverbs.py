"""rdma-core's own test suite, as Debian ships it."""

import gzip
import re
from pathlib import Path

import pytest

SHIPPED = Path("/usr/share/doc/rdma-core/tests")
EXPECTED = Path(__file__).parent.parent / "data/pyverbs-passes.txt"


@pytest.fixture(scope="module")
def suite(home):
    """Gives the modules that are not for one vendor's hardware."""
    folder = home / "tests"
    folder.mkdir()
    # Newer suites ask iproute2 for the kernel's devices, and fail on a kernel without RDMA. It would list none of ours.
    (home / "rdma").write_text("#!/bin/sh\necho '[]'\n")
    (home / "rdma").chmod(0o755)
    for source in SHIPPED.iterdir():
        if source.is_file():
            text = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
            (folder / source.name.removesuffix(".gz")).write_bytes(text)
    return {path.stem: path.read_text() for path in folder.glob("test_*.py")
            if not re.match("test_(mlx5|efa|cuda)", path.stem)}


def test_pyverbs(host, suite):
    modules = " ".join(sorted(suite))
    report = host.run(f"/usr/bin/python3 -B tests/run_tests.py --dev pvroce0 --gid 0 -v {modules}", 600)
    assert re.search(r"^OK\b", report, re.MULTILINE)
    parts = re.split(r"^test_\w+ \(tests\.([\w.]+)\)", report.rpartition("\n\n-----")[0], flags=re.MULTILINE)
    passed = {name for name, outcome in zip(parts[1::2], parts[2::2]) if re.search(r"(\.\.\. |\n)ok$", outcome)}
    # Older releases of the suite lack a few of the tests.
    expected = {name for name in EXPECTED.read_text().splitlines()
                if not name.startswith("#") and f"def {name.split('.')[2]}(" in suite.get(name.split(".")[0], "")}
    assert len(expected) >= 96
    assert expected - passed == set()
