"""`pvroce fault` and `pvroce run --fault`."""

import re
import subprocess
import time

import pytest

from vmlab.daemon import wait_until
from vmlab.host import Host


@pytest.fixture
def faulted(namespace, shared_daemon):
    yield lambda spec: Host(namespace, shared_daemon, options=["--fault", spec])
    shared_daemon.tool("fault", "off")
    wait_until(lambda: shared_daemon.status()["faults"] == [], "each run's fault to end with it")


def scenario(name):
    return f"exec host-tests --gtest_filter=Faulted.{name}"


def await_port(state):
    return f"until ibv_devinfo | grep PORT_{state}; do sleep 0.05; done"


def grown(host, before, name):
    after = host.daemon.counters()
    return {**after, **after["errors"]}.get(name, 0) - {**before, **before["errors"]}.get(name, 0)


@pytest.mark.parametrize("spec, counter", [
    ("drop=5%,seed=1", "retransmissions"), ("duplicate=5%", "duplicates"), ("reorder=5%", "out_of_sequence"),
    ("corrupt=5%", "bad_icrc"), ("ecn=5%", "cnps_received"), ("rate=100mbit", "cnps_received"),
])
def test_no_fault_of_the_network_gives_a_wrong_byte(faulted, spec, counter):
    host = faulted(spec)
    before = host.daemon.counters()
    command = "verbs-check rc 0 18600"
    assert "rc: 48 operations, every byte right" in host.run_pair(command, f"{command} 127.0.0.1")[1]
    assert grown(host, before, counter) > 0


def test_a_delay_covers_its_own_run_and_no_other(faulted, copy_host):
    # Both runs cover each packet, so a round trip is held up four times.
    report = faulted("delay=5ms").run_pair("ib_read_lat -F -n 10", "ib_read_lat -F -n 10 127.0.0.1")[1]
    assert float(re.search(r"^ 2 +10 +([\d.]+)", report, re.MULTILINE)[1]) >= 19_000
    with faulted("drop").start("echo ready; sleep 60") as bystander:
        wait_until(bystander.output, "the other run")
        assert copy_host.daemon.status()["faults"] == [{"spec": "drop", "scope": "run", "hits": 0}]
        command = "rping -v -V -C 3 -a 127.0.0.1"
        assert copy_host.run_pair(f"{command} -s", f"{command} -c")[1].count("ping data") == 3


@pytest.mark.parametrize("name, spec", [
    ("ThirdWrite", "completion=rem_access_err,opcode=write,nth=3"),
    ("Receive", "completion=loc_len_err,opcode=recv"),
    ("ThirdMr", "fail=reg_mr,nth=3"),
    ("ThirdQp", "fail=create_qp,nth=3,device=pvroce0"),
    ("QpErrorAtAPacket", "qp-error,opcode=write,nth=2"),
])
def test_faults_of_the_verbs(faulted, name, spec):
    assert "PASSED  ] 1 test" in faulted(spec).run(scenario(name))


def test_one_idle_qp_can_be_failed(faulted, copy_host):
    with copy_host.start(scenario("QpErrorWhileIdle")) as client:
        wait_until(lambda: "\nqp " in client.output(), "the QP")
        copy_host.daemon.tool("fault", "qp-error,qp=" + re.search(r"\nqp (\d+)", client.output())[1])
        assert "PASSED  ] 1 test" in client.wait()


def test_the_port_goes_down_and_comes_back(faulted, copy_host):
    with copy_host.start(scenario("PortFlap")) as client:
        for word, spec in ("ready", "port-down,device=pvroce0"), ("down", "off"):
            wait_until(lambda: f"\n{word}\n" in client.output(), word)
            copy_host.daemon.tool("fault", spec)
        assert "PASSED  ] 1 test" in client.wait()


def test_a_runs_port_goes_down_after_its_time_and_for_it_alone(faulted, copy_host):
    start = time.monotonic()
    with faulted("port-down,after=1s").start(f"{await_port('DOWN')}; sleep 600") as client:
        wait_until(client.output, "the port to go down")
        assert "PORT_DOWN" in client.output() and time.monotonic() - start >= 1
        assert "PORT_ACTIVE" in copy_host.run("ibv_devinfo")


def test_a_runs_port_comes_back_after_its_time(faulted):
    start = time.monotonic()
    faulted("port-down,for=1s").run(await_port("ACTIVE"))
    assert time.monotonic() - start >= 1


def test_a_timed_flap_gives_both_events(faulted, copy_host):
    with copy_host.start("exec stdbuf -oL ibv_asyncwatch") as watcher:
        wait_until(lambda: "async event FD" in watcher.output(), "the watcher")
        start = time.monotonic()
        copy_host.daemon.tool("fault", "port-down,after=500ms,for=1s")
        wait_until(lambda: "IBV_EVENT_PORT_ACTIVE" in watcher.output(), "the port to come back")
        assert time.monotonic() - start >= 1.5
        assert re.findall(r"IBV_EVENT_PORT_(\w+)", watcher.output()) == ["ERR", "ACTIVE"]


@pytest.mark.parametrize("words", [["fault", "{}"], ["run", "--fault", "{}", "--", "echo", "ran"]])
@pytest.mark.parametrize("spec, complaint", [
    ("dorp=1%", "'dorp' is not a word of a fault: use drop, duplicate, reorder, corrupt, ecn, delay, rate,"),
    ("drop=1%,device=b", "'device=b' is wrong: give device one of pvroce0"),
    ("drop=\x1b[2J", "'drop=\\x1b[2J' is wrong: give drop a chance from 0% to 100%"),
    ("", "'' is not a word of a fault"),
])
def test_a_bad_spec_is_refused_with_the_word_and_the_valid_ones(shared_daemon, words, spec, complaint):
    ended = subprocess.run([*shared_daemon.pvroce, *(word.format(spec) for word in words)],
                           env=shared_daemon.environment, capture_output=True, text=True, timeout=30)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert complaint in ended.stderr
    assert shared_daemon.status()["faults"] == []
