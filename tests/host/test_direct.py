"""The direct path between programs that are stopped, killed, absent or corrupt, and as faults and captures come."""

import contextlib
import re
import shutil
import signal

import pytest
from scapy.contrib.roce import BTH
from scapy.utils import rdpcap

from support.mode import FULL
from vmlab.daemon import wait_until
from vmlab.guest import HostedGuest, guest_image
from vmlab.host import NOBODY, Host, Program

MEMORY_MODES = ["copy", "map"]
# The program has a limit of its own for each trial, and names the seed that hangs.
SECONDS = 3600
COUNTERS = ("tx_packets", "tx_bytes", "rx_packets", "rx_bytes")


@pytest.fixture(params=MEMORY_MODES)
def direct(request, namespace, shared_daemon):
    return Host(namespace, shared_daemon, request.param, ["--quiet"], "direct")


def check_trials(output, count):
    passed, linked = map(int, re.search(r"(\d+) passed, (\d+) with a shared ring", output).groups())
    assert passed == count
    # Without this, the trials might all have been on the wire.
    assert linked > count / 2


@pytest.mark.parametrize("launcher", ["", "without-process-vm"], ids=["plain", "seccomp"])
def test_a_stopped_or_killed_peer_causes_no_late_write_wrong_byte_or_hang(direct, launcher):
    count = 1000 if FULL else 25
    first_seed = 1000 * (2 * bool(launcher) + MEMORY_MODES.index(direct.memory))
    check_trials(direct.run(f"exec {launcher} interruptions moments {first_seed} {count}", SECONDS), count)


def test_the_launcher_refuses_the_kernels_copy(copy_host):
    command = "machine-limits process_vm_writev 4096 0.001"
    assert float(copy_host.run(command)) > 0
    with pytest.raises(RuntimeError, match="Operation not permitted"):
        copy_host.run(f"without-process-vm {command}")


if FULL:
    def test_stops_and_kills_where_yama_restricts_the_kernels_copy(programs, test_programs):
        with HostedGuest(guest_image(), programs.parent, ["-m", "1G", "-smp", "2"]) as guest:
            guest.mount_host()
            shutil.copy(test_programs / "interruptions", guest.share)
            guest.run("echo 1 >/proc/sys/kernel/yama/ptrace_scope; ip link set lo up; "
                      f"install -d -o {NOBODY} /tmp/home; install /share/interruptions /tmp/home", 300)
            # Yama does not restrict root.
            user = (f"hosted setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "
                    "env HOME=/tmp/home PVROCE_RUNTIME_DIR=/tmp/home/run")
            with guest.start(f"exec {user} pvroced") as daemon:
                wait_until(lambda: "serving" in daemon.output() or daemon.finished(), "the guest's daemon", 300)
                assert not daemon.finished(), daemon.output()
                count = 500
                for number, memory in enumerate(MEMORY_MODES):
                    command = f"/tmp/home/interruptions moments {4000 + number * count} {count}"
                    check_trials(guest.run(f"{user} pvroce run --quiet --memory={memory} {command}", SECONDS), count)


def test_scribbling_over_the_rings_harms_no_other_connection(direct):
    count = 200 if FULL else 6
    first_seed = 1000 * MEMORY_MODES.index(direct.memory)
    check_trials(direct.run(f"exec interruptions scribble {first_seed} {count}", SECONDS), count)


@pytest.mark.parametrize("receiver", ["asleep", "stopped"])
def test_a_send_completes_though_its_receiver_does_not_poll(direct, receiver):
    assert "every byte right" in direct.run(f"exec interruptions absent {receiver}", SECONDS)


def test_atomics_on_mapped_memory_need_no_daemon(namespace, new_daemon):
    with new_daemon("atomics") as daemon:
        output = Host(namespace, daemon, "copy").run(f"exec counters alone {daemon.process.pid}", 300)
        assert "every value once" in output


def test_no_atomic_is_lost_as_a_copied_mr_of_the_same_word_comes_and_goes(namespace, new_daemon):
    with new_daemon("aliased-atomics") as daemon:
        output = Host(namespace, daemon, "copy").run(f"exec counters aliased {2000 if FULL else 100}", 300)
        assert "every value once" in output


def test_a_stream_changes_its_path_as_faults_and_captures_come_and_go(namespace, new_daemon, home, direct):
    def rows():
        assert stream.process.poll() is None, stream.output()
        return {row["number"]: row for row in daemon.status()["qp_list"] if row["type"] == "RC"}

    def paths():
        return [row["path"] for row in rows().values()]

    def expect_traffic(path):
        before = rows()
        assert [row["path"] for row in before.values()] == [path] * 2
        wait_until(lambda: all(row[key] > before[number][key] + 1000 and row["path"] == path
                               for number, row in rows().items() for key in COUNTERS),
                   f"the counters to rise on the path {path!r}", 60)

    def expect_return():
        wait_until(lambda: paths() == ["library"] * 2, "the direct path", 60)
        expect_traffic("library")

    @contextlib.contextmanager
    def capturing(*arguments):
        with Program([*daemon.pvroce, "capture", *arguments], daemon.environment, home) as capture:
            wait_until(lambda: "capturing" in capture.output(), "the capture to start")
            yield capture
            capture.wait()

    name = f"changes-{direct.memory}"
    with (new_daemon(name) as daemon,
          Host(namespace, daemon, direct.memory).start(f"exec interruptions stream {name}.end") as stream):
        expect_return()
        for seed in range(20 if FULL else 2):
            daemon.tool("fault", f"drop=1%,reorder=1%,seed={seed}")
            expect_traffic("wire")
            daemon.tool("fault", "off")
            expect_return()
            with capturing("-w", "/dev/null") as capture:
                expect_traffic("wire")
                capture.process.send_signal(signal.SIGINT)
            expect_return()
        with capturing("-c", "200", "-w", f"{name}.pcapng"):
            pass
        frames = rdpcap(str(home / f"{name}.pcapng"))
        assert len(frames) == 200 and {frame[BTH].dqpn for frame in frames} == set(rows())
        expect_return()
        (home / f"{name}.end").touch()
        assert "every byte right" in stream.wait()
