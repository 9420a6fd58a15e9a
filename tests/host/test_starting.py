"""Programs and machines that are not as the plainest case: sanitized builds, and kernels with RDMA devices."""

import subprocess
from pathlib import Path

import pytest

from vmlab.daemon import Daemon
from vmlab.host import Namespace, Program

SANITIZED = Path(__file__).parent.parent / "programs/sanitized.c"


@pytest.fixture(scope="module")
def sanitized(home):
    for name, flags in ("sanitized", []), ("sanitized-with-options", ['-DOWN_OPTIONS="exitcode=41"']):
        subprocess.run(["gcc", "-fsanitize=address", "-w", *flags, SANITIZED, "-libverbs", "-lrdmacm",
                        "-o", home / name], check=True, timeout=120)


@pytest.mark.usefixtures("sanitized")
@pytest.mark.parametrize("command, users_options, status", [
    ("./sanitized", None, 0),
    ("./sanitized read-freed", None, 1),
    ("./sanitized read-freed", "exitcode=42", 42),
    ("env ASAN_OPTIONS=exitcode=43 ./sanitized read-freed", None, 43),
    ("./sanitized-with-options read-freed", None, 41),
])
def test_a_program_with_gccs_address_sanitizer_starts(shared_daemon, home, command, users_options, status):
    environment = {"PATH": "/usr/bin", "PVROCE_RUNTIME_DIR": str(shared_daemon.folder)}
    if users_options:
        environment["ASAN_OPTIONS"] = users_options
    with Program([*shared_daemon.pvroce, "run", "--", *command.split()], environment, home) as program:
        assert program.process.wait(60) == status, program.output()
        assert "opened pvroce0" in program.output()
        assert ("heap-use-after-free" in program.output()) == (status != 0)


def test_the_class_folder_lists_our_device_beside_the_kernels(programs):
    script = """
        mount -t tmpfs none /sys/class
        list() { "$0" run -- sh -c 'echo $(ls /sys/class/infiniband) / $(cat /sys/class/infiniband/*/node_desc)'; }
        list
        mkdir /sys/class/infiniband
        list
        mkdir /sys/class/infiniband/mlx5_0
        echo card >/sys/class/infiniband/mlx5_0/node_desc
        list
        rm -r /sys/class/infiniband/mlx5_0
        list
    """
    with Namespace(privileged=True) as namespace, Daemon(programs, launcher=namespace.launcher) as daemon:
        listed = subprocess.check_output(
            [*namespace.launcher, "unshare", "--mount", "sh", "-ec", script, programs / "pvroce"],
            env=daemon.environment, text=True, timeout=60)
    alone = "pvroce0 / pvroce"
    assert listed.splitlines() == [alone, alone, "mlx5_0 pvroce0 / card pvroce", alone]
