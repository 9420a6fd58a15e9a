"""rdma-core's own test suite, as Debian ships it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support import pyverbs
from support.mode import FULL

SHIPPED = Path("/usr/share/doc/rdma-core/tests")
EXPECTED = Path(__file__).parent.parent / "data/pyverbs-passes.txt"


@pytest.fixture(scope="module", params=["system", "trixie"] if FULL else ["system"])
def suite(home, request):
    """Gives a Python, the suite's folder, and its modules that are not for one vendor's hardware.

    Debian 13, or trixie, has rdma-core 56.
    """
    folder = home / request.param
    if request.param == "system":
        folder.mkdir()
        python, shipped = "/usr/bin/python3", SHIPPED
    else:
        script = Path(__file__).parents[2] / "scripts/current-rdma-core"
        shutil.copytree(subprocess.check_output([script, request.param], text=True).strip(), folder, symlinks=True)
        python, shipped = pyverbs.python_in(folder), folder / "python/share/doc/rdma-core/tests"
    pyverbs.unpack(shipped, folder / "tests")
    return python, folder / "tests", {path.stem: path.read_text() for path in (folder / "tests").glob("test_*.py")
                                      if not re.match("test_(mlx5|efa|cuda)", path.stem)}


def test_pyverbs(host, suite):
    python, folder, modules = suite
    passed = pyverbs.run(host, python, folder, sorted(modules))
    listed = {name for name in EXPECTED.read_text().splitlines() if not name.startswith("#")}
    # Older releases of the suite lack a few of the tests.
    expected = {name for name in listed if f"def {name.split('.')[2]}(" in modules.get(name.split(".")[0], "")}
    assert len(expected) >= (len(listed) if folder.parent.name == "trixie" else 96)
    paging = {f"test_odp.OdpTestCase.{name}" for name in re.findall(r"def (test_\w+)", modules["test_odp"])
              if not re.search("xrc|huge", name)}
    assert len(paging) >= 9
    assert (expected | paging) - passed == set()
