"""rdma-core's own test suite, as Debian ships it."""

import re
from pathlib import Path

import pytest

from support import pyverbs

SHIPPED = Path("/usr/share/doc/rdma-core/tests")
EXPECTED = Path(__file__).parent.parent / "data/pyverbs-passes.txt"


@pytest.fixture(scope="module")
def suite(home):
    """Gives the modules that are not for one vendor's hardware."""
    pyverbs.unpack(SHIPPED, home / "tests", home)
    return {path.stem: path.read_text() for path in (home / "tests").glob("test_*.py")
            if not re.match("test_(mlx5|efa|cuda)", path.stem)}


def test_pyverbs(host, suite):
    passed = pyverbs.run(host, "/usr/bin/python3", "tests", sorted(suite))
    # Older releases of the suite lack a few of the tests.
    expected = {name for name in EXPECTED.read_text().splitlines()
                if not name.startswith("#") and f"def {name.split('.')[2]}(" in suite.get(name.split(".")[0], "")}
    assert len(expected) >= 96
    assert expected - passed == set()
