"""Our own verbs tests, and clients and daemons that come to a bad end."""

import os
import random
import re
import signal
import socket
import struct
import subprocess
import time

import pytest

from support import resources
from vmlab.daemon import wait_until
from vmlab.host import Host

PROTOCOL = 0x7076726300000001


def scenario(name):
    return f"exec host-tests --gtest_filter=Scenario.{name}"


@pytest.mark.parametrize("group", ["Verbs", "Events", "Memory", "Cm", "Loader", "Posting", "Process", "AtomicWrite",
                                   "Flush", "Paging", "Timestamps"])
def test_our_verbs_tests(host, group):
    assert re.search(r"PASSED  \] [1-9]", host.run(f"host-tests --gtest_filter='{group}.*'", 120))


def test_flush_and_atomic_write_between_two_programs_through_faults(host):
    faulty = Host(host.namespace, host.daemon, host.memory, ["--fault", "drop=1%,duplicate=2%,reorder=2%"], host.path)
    for each in host, faulty:
        for output in each.run_pair("verbs-check flush 0 18600", "verbs-check flush 0 18600 127.0.0.1", 120):
            assert "flush: 30 operations, every byte right" in output


def test_every_advertised_object_can_be_made(copy_host, full):
    kinds = "Limits.*" if full else "Limits.*-Limits.Mrs"
    assert re.search(r"PASSED  \] [1-9]", copy_host.run(f"host-tests --gtest_filter='{kinds}'", 600))


def test_verbs_work_with_qps_spread_over_two_poll_cores(namespace, new_daemon):
    cpus = ",".join(map(str, os.sched_getaffinity(0)))
    with new_daemon("two", f"--lcores=0@({cpus}),1@({cpus})", "--no-huge", "--no-pci", "--no-shconf", "--no-telemetry",
                    "--") as daemon:
        output = Host(namespace, daemon).run("host-tests --gtest_filter='Verbs.*:Events.*:Cm.*'", 120)
        assert re.search(r"PASSED  \] [1-9]", output)


def test_posts_and_polls_make_no_system_call_while_the_daemon_is_awake(namespace, new_daemon):
    with new_daemon("awake", "--idle=poll") as daemon:
        assert "PASSED  ] 1 test" in Host(namespace, daemon).run(scenario("WithoutSystemCalls"))


@pytest.mark.parametrize("name", ["FullQueuesOfAStoppedDaemon", "ForkWhileEveryLockIsHeld"])
def test_a_thread_that_waits_for_the_daemon_holds_up_no_post_or_child(namespace, new_daemon, name):
    with new_daemon(name) as daemon:
        try:
            output = Host(namespace, daemon).run(f"export DAEMON={daemon.process.pid}; {scenario(name)}")
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        assert "PASSED  ] 1 test" in output


def test_200_killed_clients_leave_nothing_behind(namespace, new_daemon):
    chance = random.Random(1)
    with new_daemon("kills") as daemon:
        pid = daemon.process.pid

        def kill_clients(count):
            for number in range(0, count, 2):
                with (Host(namespace, daemon, "copy").start(scenario("BusyForEver")) as first,
                      Host(namespace, daemon, "map").start(scenario("BusyForEver")) as second):
                    wait_until(lambda: "busy" in first.output() and "busy" in second.output(), f"client {number}")
                    time.sleep(chance.uniform(0, 0.03))
                    assert first.process.poll() is None and second.process.poll() is None

        def holdings():
            counters = daemon.counters("pvroce0")
            return ([counters[key] for key in ("clients", "qps", "cqs", "mrs", "cm_ids", "connections")],
                    resources.settled_handles(daemon))

        before = holdings()
        # Thread stacks, packet buffers, malloc arenas and QP 1's rings are touched for the first time here.
        kill_clients(200)
        wait_until(lambda: holdings() == before, "the daemon to let go")
        memory = resources.resident_kib(pid)
        kill_clients(200)
        wait_until(lambda: holdings() == before, "the daemon to let go")
        assert resources.resident_kib(pid) < memory + 1024


@pytest.mark.parametrize("trouble", ["Scribbling", "BusyForEver"])
def test_a_scribbling_or_stopped_client_harms_no_other(host, trouble):
    with host.start(scenario(trouble)) as troublemaker:
        wait_until(lambda: "busy" in troublemaker.output(), "the client to start")
        if trouble == "BusyForEver":
            time.sleep(0.05)
            os.killpg(troublemaker.process.pid, signal.SIGSTOP)
        with host.start("exec verbs-check rc 0 18600") as server:
            wait_until(host.namespace.has_tcp_listener, "the server")
            assert "every byte right" in host.run("verbs-check rc 0 18600 127.0.0.1")
            assert "every byte right" in server.wait()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_clients_learn_of_the_daemons_death(namespace, new_daemon, ending):
    with new_daemon("dying") as daemon, Host(namespace, daemon).start(scenario("OutlivingTheDaemon")) as client:
        wait_until(lambda: "waiting" in client.output(), "the client to post")
        daemon.process.send_signal(ending)
        daemon.process.wait(20)
        assert "PASSED  ] 1 test" in client.wait()


@pytest.mark.parametrize("message, explanation", [
    (b"x", b"different versions"),
    (bytes(184), b"different versions"),
    (struct.pack("<QI", PROTOCOL, 2).ljust(184, b"\0"), b"before the device was opened"),
    (struct.pack("<QI", PROTOCOL, 0x103).ljust(184, b"\0"), b"cannot reach this program's memory"),
    (struct.pack("<QI", PROTOCOL, 0x10f).ljust(20_000, b"\0"), b"not an rdma_cm channel"),
])
def test_a_bad_message_gets_a_clear_error(shared_daemon, message, explanation):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(20)
        connection.connect(str(shared_daemon.folder / "host.sock"))
        connection.send(message)
        reply = connection.recv(4096)
    assert reply[12] != 0
    assert explanation in reply


# Not the shared daemon: that one is `nobody` in a user namespace, where every stranger has that id too, and only
# file permissions tell them apart.
def test_other_users_cannot_use_or_replace_the_sockets(daemon):
    paths = [daemon.folder, daemon.folder / "host.sock", daemon.folder / "admin.sock"]
    assert [path.stat().st_mode & 0o077 for path in paths] == [0, 0, 0]
    # Only root can be someone else. This stranger may pass file permissions, so the programs' own checks must stop it.
    if os.geteuid() == 0:
        stranger = ["setpriv", "--reuid=65533", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
        knock = ("import socket, sys; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); s.settimeout(20); "
                 "s.connect(sys.argv[1]); print(s.recv(1))")
        assert subprocess.check_output([*stranger, "/usr/bin/python3", "-c", knock, paths[1]], text=True) == "b''\n"
        intruder = subprocess.run([*stranger, daemon.pvroce[-1] + "d"], env=daemon.environment,
                                  stderr=subprocess.PIPE, text=True, timeout=20)
        assert "not a folder that only you can write to" in intruder.stderr
