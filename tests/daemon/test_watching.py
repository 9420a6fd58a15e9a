"""`pvroce stat` in each format, `pvroce top` in a terminal, and DPDK's telemetry."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from vmlab.daemon import Daemon, wait_until
from vmlab.host import Host, Namespace

# 15 bytes, as the kernel keeps no more.
NAME = b'a "b\'\n\x1b[2J\\\xc2\x9b\xffz'
SHOWN = 'a "b\'\\x0a\\x1b[2J\\\\xc2\\x9b\\xffz'


@pytest.fixture(scope="module")
def namespace():
    with Namespace(privileged=True) as made:
        yield made


@contextlib.contextmanager
def busy(namespace, daemon, test_programs, path="direct"):
    """A stream between a server and a client with an awkward name."""
    awkward = os.path.join(bytes(daemon.folder.parent), NAME)
    shutil.copy(test_programs / "verbs-load", awkward)
    host = Host(namespace, daemon, path=path)
    arguments = "stream 65536 600 0 18600"
    with host.serve(f"{test_programs}/verbs-load {arguments}"), host.start(f"exec ./a\\ * {arguments} 127.0.0.1"):
        wait_until(lambda: daemon.counters()["completions"] > 10, "traffic")
        yield


@pytest.fixture
def loaded(namespace, programs, test_programs):
    """The stream is on the wire path, because on the library path it would put no load on the poll core."""
    with (Daemon(programs, ["--vm", "a"], launcher=namespace.launcher) as daemon,
          busy(namespace, daemon, test_programs, "wire")):
        yield daemon


def test_stat_shows_clients_qps_rates_and_load(loaded):
    status = loaded.status()
    assert [client["name"] for client in status["client_list"]] == ["verbs-load", SHOWN]
    one, other = status["qp_list"]
    assert (one["type"], one["state"], one["peer"], one["peer_qp"]) == ("RC", "RTS", "127.0.0.1", other["number"])
    assert one["tx_bytes"] > 65536 and 0 < status["cores"][0]["busy_seconds"] < status["uptime_seconds"]
    text = loaded.tool("stat")
    assert SHOWN in text and "\x1b" not in text

    # On a busy machine, the stream may get no CPU during one sample.
    def shows_the_stream():
        text = loaded.tool("stat")
        rate = float(re.search(r"^pvroce0 +up +3 +3 +\d+ +\d+ +(\S+)", text, re.MULTILINE)[1])
        return rate > 0 and re.search(r"core load: [1-9]\d*%", text)

    wait_until(shows_the_stream, "a rate and a load")


def test_promtool_accepts_the_metrics(loaded):
    loaded.tool("fault", "corrupt=1%")
    wait_until(lambda: loaded.counters()["errors"].get("bad_icrc"), "an error")
    text = loaded.tool("stat", "--prometheus")
    promtool = shutil.which("promtool") or Path(__file__).parents[2] / "build/tools/usr/bin/promtool"
    subprocess.run([promtool, "check", "metrics"], input=text, text=True, check=True, timeout=60)
    assert re.search(r'^pvroce_device_errors_total{device="pvroce0",cause="bad_icrc"} [1-9]', text, re.MULTILINE)
    assert 'pvroce_device_tx_bytes_total{device="a"} 0\n' in text
    assert f"name={json.dumps(SHOWN)}}} 1\n" in text


def test_an_awkward_name_stays_text_in_the_log(namespace, programs, test_programs):
    with Daemon(programs, launcher=namespace.launcher) as daemon:
        shutil.copy(test_programs / "mistakes", os.path.join(bytes(daemon.folder.parent), NAME))
        assert f"pvroce: {SHOWN}[" in Host(namespace, daemon).run("./a\\ * wrong-lkey")
        daemon.await_log(f"pvroce0: {SHOWN}[")


def test_top_follows_a_resize_and_a_restart(namespace, programs, test_programs, tmp_path):
    def tmux(*arguments):
        return subprocess.run(["tmux", "-f", "/dev/null", "-S", tmp_path / "tmux", *arguments], check=True, text=True,
                              stdout=subprocess.PIPE, timeout=30).stdout

    def await_screen(pattern):
        wait_until(lambda: re.search(pattern, tmux("capture-pane", "-p"), re.DOTALL), f"the screen to show {pattern}")

    folder = tmp_path / "run"
    top = shlex.join(["env", f"PVROCE_RUNTIME_DIR={folder}", f"{programs}/pvroce", "top", "-d", "0.2"])
    tmux("new-session", "-d", "-x", "130", "-y", "30", f"echo before; {top}; echo left with $?; sleep 120")
    try:
        for _ in range(2):
            await_screen("^Waiting: no daemon serves")
            with Daemon(programs, [], folder, namespace.launcher) as daemon, busy(namespace, daemon, test_programs):
                whole = rf"^pvroced .* pid {daemon.process.pid},.*failed.*{re.escape(SHOWN)}.*RC +RTS +127.0.0.1"
                whole += r" +\d+ +library"
                await_screen(whole)
                tmux("resize-window", "-x", "30", "-y", "6")
                await_screen(r"^pvroced [^\n]*\n\ndevice [^\n]*\npvroce0 [^\n]*\n\nand \d+ more lines\n$")
                tmux("resize-window", "-x", "130", "-y", "30")
                await_screen(whole)
        tmux("send-keys", "q")
        await_screen("^before\nleft with 0")
    finally:
        tmux("kill-server")


def test_top_needs_a_terminal(daemon):
    result = subprocess.run([*daemon.pvroce, "top"], env=daemon.environment, capture_output=True, text=True, timeout=30)
    assert result.returncode == 2 and "use `pvroce stat`" in result.stderr


def test_telemetry_has_the_same_counters(namespace, programs, test_programs, tmp_path_factory):
    place = tmp_path_factory.mktemp("t")
    launcher = [*namespace.launcher, "env", f"RUNTIME_DIRECTORY={place}"]
    with (Daemon(programs, ["--no-huge", "--", "--vm", "a"], launcher=launcher) as daemon,
          socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link):
        def ask(command):
            link.send(command.encode())
            return json.loads(link.recv(65536))[command.partition(",")[0]]

        Host(namespace, daemon).run(f"{test_programs}/mistakes write-past-end")
        link.settimeout(20)
        link.connect(str(next(place.rglob("dpdk_telemetry.v2"))))
        link.recv(65536)
        assert ask("/pvroce/devices") == ["pvroce0", "a"]
        told, counters = ask("/pvroce/device,pvroce0"), daemon.counters()
        assert told["tx_bytes"] == counters["tx_bytes"] > 4096 and told["errors_out_of_bounds"] == 1
        assert ask("/pvroce/core,0")["busy_microseconds"] > 0
        assert ask("/pvroce/device,nobody") is None and ask("/pvroce/uplink") is None
