"""The simulator, the incast, and in a full run the proof that the simulator finds bugs."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.mode import FULL

ROOT = Path(__file__).resolve().parents[2]
CI_SEEDS = 2000
COVERED = {"RC", "UC", "UD", "on SRQs", "inline", "windows", "fast registrations", "remote invalidations",
           "deregistrations", "errors", "failed copies", "moves", "stalls", "resent"}
# A file, a piece of it, what stands there instead, and what the simulator says.
BUGS = {
    "an ACK completes a READ that lacks responses": (
        "emu/roce/requester_receive.cpp", "if (!record(index).awaits_response()) continue;",
        "if (record(index).opcode != PVRDMA_WR_ATOMIC_FETCH_AND_ADD) continue;", "a wrong byte|a request failed"),
    "a READ that is asked for again goes on from its old address": (
        "emu/roce/responder_reply.cpp", "reply.value = headers.address;", "", "a wrong byte"),
    "a repeated atomic runs again": (
        "emu/roce/responder_receive.cpp", "repeat_reply(headers);",
        "if (headers.info().kind == Kind::atomic) (void)on_atomic(headers); else repeat_reply(headers);",
        "a wrong byte|a request failed"),
    "PSNs are compared without their wrap": (
        "emu/roce/responder_receive.cpp", "if (headers.psn < expected_) {",
        "if (headers.psn.value() < expected_.value()) {", "a hang|a request failed"),
    "the last SEND is delivered again when it is repeated": (
        "emu/roce/responder_receive.cpp", "if (headers.psn == expected_) return true;",
        "if (headers.psn + 1 == expected_ && headers.opcode == 4) expected_ = headers.psn;\n"
        "if (headers.psn == expected_) return true;", "receive|a hang"),
    "a QP that waits for its rate is never woken": (
        "emu/roce/congestion.cpp", "resume_at_ = rate_control.next_send();", "", "a hang|a request failed"),
    "the ICRC is not checked": (
        "emu/wire/packet.cpp", "return Cause::bad_icrc;", "(void)0;", "a wrong byte|a request failed|wrong message"),
    "a late copy of a READ fails the QP once the key has gone": (
        "emu/roce/responder_reply.cpp", "if (reply.answered) {", "if (false) {",
        "a healthy QP failed|a request failed|a receive failed"),
    "a core sends nothing while another's inbox is full": (
        "pmd/forwarder.cpp", "if (replace_buffers() &&", "if (!has_outbound_ && replace_buffers() &&", "a hang"),
    "a failed copy fails the completions before it too": (
        "emu/roce/engine.cpp", "qp->fail_copy(checkpoints_[failed]);", """qp->fail_copy(checkpoints_[failed]);
        for (u32 at = checkpoints_[0].recv_cq_tail; at != checkpoints_[failed].recv_cq_tail; ++at)
            store(qp->recv_cq->ring.slot(at) + offsetof(abi::Cqe, status), u32{PVRDMA_WC_LOC_PROT_ERR});""",
        "a receive failed"),
    "an unsignaled READ whose copy failed gets no completion": (
        "emu/roce/queue_pair.cpp", "sq.head = checkpoint.sq_head;", "", "had to fail|completion|a request failed"),
    "waiting for another core spends a retry": (
        "pmd/forwarder_backlog.cpp", "if (peer == nullptr || home == nullptr) return", "if (true) return",
        "a request failed with status 12"),
    "the fast path drops the solicited flag": (
        "emu/roce/short_path.cpp", "headers.solicited = solicited;", "headers.solicited = solicited && false;",
        "the fast paths and the general code give different results"),
}


def simulate(program, first, count):
    return subprocess.run([str(program), str(first), str(count)], stdout=subprocess.PIPE, text=True, timeout=3000)


def test_no_seed_gives_a_wrong_byte_a_wrong_completion_or_a_hang(test_programs):
    count = 100_000 if FULL else CI_SEEDS
    output = simulate(test_programs / "simulator", 0, count).stdout
    assert output.startswith(f"{count} seeds passed")
    assert {name for amount, name in re.findall(r"^ +(\d+) (.*)", output, re.M) if int(amount) > 0} >= COVERED


def test_a_seed_runs_alike_alone_and_after_others(test_programs):
    def totals(first, count):
        output = simulate(test_programs / "simulator", first, count).stdout
        return [int(number) for number in re.findall(r"\d+", output)]

    assert totals(0, 30) == [sum(column) for column in zip(*(totals(first, 10) for first in (0, 10, 20)))]


def test_an_incast_keeps_the_link_busy_and_is_fair(programs):
    speeds = "1,25,100" if FULL else "25"
    report = subprocess.run([str(programs / "pvroce-bench"), "--incast", "64", "--link", speeds, "--json"],
                            stdout=subprocess.PIPE, check=True, timeout=600).stdout
    rows = json.loads(report)["incast"]
    assert len(rows) == len(speeds.split(","))
    for row in rows:
        assert row["busy"] >= 0.9 and row["fairness"] >= 0.95 and row["failed_qps"] == 0 and row["cnps"] > 0


if FULL:
    @pytest.fixture(scope="module")
    def copy(tmp_path_factory):
        folder = tmp_path_factory.mktemp("planted") / "source"
        shutil.copytree(ROOT, folder, ignore=lambda parent, _: ["build", ".git"] if parent == str(ROOT) else [])
        return folder

    @pytest.mark.parametrize("bug", BUGS)
    def test_a_planted_bug_is_found_and_replayed(copy, bug):
        name, right, wrong, finding = BUGS[bug]
        source = (copy / name).read_text()
        assert source.count(right) == 1
        (copy / name).write_text(source.replace(right, wrong))
        try:
            subprocess.run([copy / "scripts/build", "planted", "-Dtests=true", "-Doptimization=0", "--",
                            "tests/simulator"], check=True, timeout=900)
        finally:
            (copy / name).write_text(source)
        found = simulate(copy / "build/planted/tests/simulator", 0, CI_SEEDS)
        print(found.stdout)
        assert found.returncode == 1 and re.search(finding, found.stdout)
        seed = re.search(r"To replay it: simulator (\d+) 1", found.stdout)[1]
        assert simulate(copy / "build/planted/tests/simulator", seed, 1).stdout == found.stdout
