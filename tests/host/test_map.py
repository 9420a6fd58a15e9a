"""Map mode beside another card, and with more cores and privileges than test_clients.py gives it."""

import os
import re
import subprocess
from pathlib import Path

from vmlab.daemon import Daemon
from vmlab.host import Host

OTHER_CARD = Path(__file__).parents[1] / "programs/other_card.c"


def test_pages_that_another_card_has_registered_stay_where_they_are(namespace, shared_daemon, home):
    library = home / "libother-card.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, OTHER_CARD], check=True)
    command = f"LD_PRELOAD=$LD_PRELOAD:{library} host-tests --gtest_filter='OtherCard.*'"
    assert "PASSED  ] 1 test" in Host(namespace, shared_daemon, "map").run(command)


def test_memory_with_two_poll_cores_and_this_users_privileges(programs, test_programs):
    """Root may hold other threads with a userfaultfd, and io_uring does not count its pins."""
    cpus = ",".join(map(str, os.sched_getaffinity(0)))
    eal = [f"--lcores=0@({cpus}),1@({cpus})", "--no-huge", "--no-pci", "--no-shconf", "--no-telemetry", "--"]
    # The host device takes its addresses from the daemon's namespace.
    unshare = ["unshare", "--net"] if os.geteuid() == 0 else ["unshare", "--net", "--map-root-user"]
    launcher = [*unshare, "sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"', "sh"]
    with Daemon(programs, eal, launcher=launcher) as daemon:
        enter = ["nsenter", f"--target={daemon.process.pid}", "--net",
                 *([] if os.geteuid() == 0 else ["--user", "--preserve-credentials"])]
        tests = [test_programs / "host-tests", "--gtest_filter=Memory.*"]
        result = subprocess.run([*enter, programs / "pvroce", "run", "--memory=map", *tests], env=daemon.environment,
                                stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)
    assert result.returncode == 0 and re.search(r"PASSED  \] [1-9]", result.stdout), result.stdout[-6000:]
