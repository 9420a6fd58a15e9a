"""An ordinary user with a daemon, on a machine that has the applications."""

import subprocess
from pathlib import Path

import pytest

from support.home import ordinary_home
from vmlab.daemon import Daemon
from vmlab.host import Host, Namespace

# libfabric passes over loopback interfaces.
VETH = "ip link add v0 up type veth peer v1 && ip link set v1 up && ip address add 192.0.2.1/24 dev v0"


@pytest.fixture(scope="package")
def home(programs, test_programs):
    subprocess.run([Path(__file__).parents[2] / "scripts/deps", "applications"], check=True, timeout=1200)
    with ordinary_home(programs, test_programs) as folder:
        yield folder


@pytest.fixture
def host(home):
    """An ordinary user's, with default options."""
    with (Namespace(setup=VETH) as namespace,
          Daemon(home / "prefix/bin", [], home / "run", namespace.launcher) as daemon):
        yield Host(namespace, daemon)
