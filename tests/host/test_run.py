"""`pvroce run` and the daemon that it starts."""

import json
import shutil
import signal
import subprocess

import pytest

from vmlab.daemon import wait_until


@pytest.fixture
def pvroce(namespace, home, request):
    """Starts a command in a folder that no daemon serves yet. The daemon is told to go afterwards."""
    folder = home / f"on-demand-{abs(hash(request.node.name))}"

    def start(*arguments, prefix="prefix"):
        return subprocess.Popen([*namespace.launcher, home / prefix / "bin/pvroce", *arguments], text=True, cwd=home,
                                env={"PATH": "/usr/bin:/bin", "PVROCE_RUNTIME_DIR": str(folder)},
                                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    start.folder = folder
    yield start
    wait_until(lambda: not (folder / "host.sock").exists(), "the daemon to leave")


def finish(process):
    output, errors = process.communicate(timeout=30)
    return process.returncode, output, errors


def test_the_commands_status_arguments_and_streams_pass_through(pvroce):
    assert finish(pvroce("run", "--", "sh", "-c", "echo out; echo err >&2; exit 7")) == (7, "out\n", "err\n")
    assert finish(pvroce("run", "--memory", "map", "echo", "--memory=x", "--", "[a,b]"))[1] == "--memory=x -- [a,b]\n"
    assert finish(pvroce("run", "sh", "-c", "kill -USR1 $$"))[0] == 128 + signal.SIGUSR1
    assert finish(pvroce("run", "no-such")) == (127, "", "pvroce: cannot run no-such: No such file or directory\n")
    assert finish(pvroce("run"))[0] == finish(pvroce("run", "--memory=fast", "true"))[0] == 2

    sleeper = pvroce("run", "sh", "-c", "echo up; exec sleep 60")
    assert sleeper.stdout.readline() == "up\n"
    sleeper.terminate()
    assert finish(sleeper)[0] == 128 + signal.SIGTERM


def test_concurrent_runs_share_one_daemon_which_leaves_after_them(pvroce, home):
    # Each lasts until its input is closed, so that they overlap however slowly they start.
    script = f"{home}/prefix/bin/pvroce stat --json | tr -d '\\n'; echo; cat"
    runs = [pvroce("run", "sh", "-c", script) for _ in range(6)]
    pids = {json.loads(run.stdout.readline())["pid"] for run in runs}
    assert [finish(run)[0] for run in runs] == [0] * 6
    assert len(pids) == 1
    wait_until(lambda: "stopped" in (pvroce.folder / "daemon.log").read_text(), "the daemon to leave")


def test_children_see_the_device_and_its_files_from_a_prefix_with_a_space(pvroce, home):
    shutil.copytree(home / "prefix", home / "my prefix")
    script = """
        ibv_devices | grep -c pvroce0
        test -c /dev/infiniband/pvroce0 && cd /tmp && ls /sys/class/infiniband/pvroce0/device/net/
        cat /sys/class/infiniband/pvroce0/ports/1/gid_attrs/types/0 /sys/class/infiniband/pvroce0/ports/1/pkeys/0
        id -u | grep -vx 0 >/dev/null && grep CapEff /proc/self/status
    """
    expected = "1\nlo\nRoCE v2\n0xffff\nCapEff:\t0000000000000000\n"
    assert finish(pvroce("run", "sh", "-c", script, prefix="my prefix")) == (0, expected, "")
