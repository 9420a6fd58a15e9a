"""Captures, read by tshark and scapy."""

import collections
import re
import signal
import subprocess

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.utils import rdpcap

from vmlab.daemon import wait_until
from vmlab.host import Host, Program

# These take any short SEND for their own, and then call it malformed.
PAYLOAD_GUESSES_OFF = ["--disable-protocol", "rpcordma", "--disable-protocol", "nvme-rdma",
                       "--disable-heuristic", "mellanox_eoib"]
RPING = "rping -V -S 5000 -C 3 -a 127.0.0.1"


def dissect(path, *fields):
    command = ["tshark", "-n", "-r", str(path), *PAYLOAD_GUESSES_OFF, "-T", "fields", *(f"-e{name}" for name in fields)]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return [line.split("\t") for line in output.splitlines()]


def start_capture(daemon, home, script):
    program = Program([*daemon.pvroce[:-1], "sh", "-c", script.format(pvroce=daemon.pvroce[-1])],
                      {**daemon.environment, "HOME": str(home)}, home)
    wait_until(lambda: "capturing" in program.output(), "the capture to start")
    return program


def test_tshark_and_scapy_agree_with_a_capture_of_every_opcode(copy_host, home):
    daemon = copy_host.daemon
    before = daemon.counters()["tx_packets"]
    with start_capture(daemon, home, "exec {pvroce} capture -w all.pcapng") as capture:
        marking = Host(copy_host.namespace, daemon, options=["--fault", "ecn,opcode=write,nth=5"])
        for host, command in (marking, "verbs-check rc,uc,ud 0 18600"), (copy_host, "verbs-check ud 1 18600"):
            host.run_pair(command, f"{command} 127.0.0.1")
        copy_host.run_pair(f"{RPING} -s", f"{RPING} -c")
        wait_until(lambda: daemon.counters()["connections"] == 0, "the clients to go")
        capture.process.send_signal(signal.SIGINT)
        count = daemon.counters()["tx_packets"] - before
        assert f"{count} packets captured, 0 skipped" in capture.wait()

    rows = dissect(home / "all.pcapng", "frame.protocols", "infiniband.bth.opcode", "frame.time_epoch")
    assert len(rows) == count
    assert all(":udp:infiniband" in protocols and "malformed" not in protocols for protocols, _, _ in rows)
    assert {int(opcode) for _, opcode, _ in rows} >= {*range(21), *range(32, 44), 100, 101, 129}
    times = [float(time) for _, _, time in rows]
    assert times == sorted(times) and abs(times[-1] - (home / "all.pcapng").stat().st_mtime) < 60

    over_ipv4 = [packet for packet in rdpcap(str(home / "all.pcapng")) if IP in packet]
    assert 0 < len(over_ipv4) < count
    for packet in over_ipv4:
        assert packet[BTH].compute_icrc(None) == packet.original[-4:]


def test_a_runs_capture_is_whole_and_its_own(copy_host, home):
    captured = Host(copy_host.namespace, copy_host.daemon,
                    options=["--capture", "run.pcapng", "--fault", "drop,opcode=read,nth=1"])
    endless = "ib_write_bw -R -s 64 -t 1 -n 100000000 -p 18700"
    before = copy_host.daemon.counters()["completions"]
    with copy_host.serve(endless), copy_host.start(f"exec {endless} 127.0.0.1"):
        wait_until(lambda: copy_host.daemon.counters()["completions"] > before + 100, "the other transfer")
        listeners = copy_host.daemon.counters()["cm_listeners"]
        with copy_host.start(f"exec {RPING} -s") as server:
            wait_until(lambda: copy_host.daemon.counters()["cm_listeners"] > listeners, "the server")
            assert captured.run(f"{RPING} -c") in ("", "client DISCONNECT EVENT...\n")
            server.wait()
    rows = dissect(home / "run.pcapng", "infiniband.bth.destqp", "infiniband.mad.attributeid", "frame.comment")
    assert len({qp for qp, _, _ in rows}) == 3
    mads = [int(attribute, 16) for _, attribute, _ in rows if attribute]
    request, reply, ready, disconnect_reply = 0x10, 0x13, 0x14, 0x16
    assert (mads[:3], mads[-1]) == ([request, reply, ready], disconnect_reply)
    assert collections.Counter(comment for _, _, comment in rows if comment) == {"fault: dropped": 1}


def test_a_stalled_reader_costs_only_counted_packets(copy_host, home):
    daemon = copy_host.daemon
    before = daemon.counters()["tx_packets"]
    with start_capture(daemon, home, "exec {pvroce} capture -w /dev/null") as capture:
        capture.process.send_signal(signal.SIGSTOP)
        copy_host.run_pair("ib_write_bw -n 2000", "ib_write_bw -n 2000 127.0.0.1")
        capture.process.send_signal(signal.SIGCONT)
        capture.process.send_signal(signal.SIGTERM)
        written, skipped = map(int, re.search(r"(\d+) packets captured, (\d+) skipped", capture.wait()).groups())
    assert min(written, skipped) > 10_000
    assert written + skipped == daemon.counters()["tx_packets"] - before


def test_a_capture_goes_down_a_pipe(copy_host, home):
    script = "{pvroce} capture -c 3 -w - | tshark -n -r - -T fields -e infiniband.mad.attributeid"
    with start_capture(copy_host.daemon, home, script) as capture:
        copy_host.run_pair(f"{RPING} -s", f"{RPING} -c")
        assert re.findall(r"^0x\w+$", capture.wait(), re.MULTILINE) == ["0x0010", "0x0013", "0x0014"]


@pytest.mark.parametrize("path, reason", [("/no/such/folder/x", "No such file"), ("/dev/full", "No space left")])
def test_a_file_that_cannot_be_written_stops_the_run(copy_host, path, reason):
    with pytest.raises(RuntimeError, match=f"ended with 1:\npvroce: cannot write {path}: {reason}[^\n]*\n$"):
        Host(copy_host.namespace, copy_host.daemon, options=["--capture", path]).run("echo ran")
