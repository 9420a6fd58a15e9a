"""Two machines for an ordinary user, with a router between them."""

import contextlib
import itertools

import pytest

from support.home import ordinary_home
from vmlab.daemon import Daemon
from vmlab.host import Host
from vmlab.machines import two_sites


@pytest.fixture(scope="package")
def home(programs, test_programs):
    with ordinary_home(programs, test_programs) as folder:
        yield folder


@pytest.fixture(scope="package")
def machine(home):
    numbers = itertools.count()

    @contextlib.contextmanager
    def start(site, run=("--udp",), daemon=(), small_buffers=False):
        """Gives a host with a daemon of its own. `run` and `daemon` are their options."""
        launcher = site.namespace.unprivileged_launcher()
        preload = ["env", f"LD_PRELOAD={home}/plugins/libsmall-buffers.so"] if small_buffers else []
        with Daemon(home / "prefix/bin", daemon, home / f"run{next(numbers)}", [*launcher, *preload]) as started:
            host = Host(site.namespace, started, options=run)
            host.site = site
            yield host
    return start


@pytest.fixture
def routed():
    with two_sites(routed=True) as made:
        yield made


@pytest.fixture
def machines(machine, routed):
    """The server and the client. Only their runs ask for --udp."""
    with machine(routed[0]) as left, machine(routed[1]) as right:
        yield left, right
