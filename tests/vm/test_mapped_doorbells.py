"""Stock guests whose programs' doorbells are plain memory."""

import pytest

from vmlab import perftest
from vmlab.pairs import run_pair


def pair(lab, command):
    return run_pair(lab.b, command, lab.a, f"{command} {lab.b.ipv4}")


def doorbell_messages(lab):
    return [lab.daemon.counters(name)["doorbell_messages"] for name in "ab"]


@pytest.mark.parametrize("tool, size", [("ib_write_bw", 65536), ("ib_read_bw", 65536), ("ib_send_bw", 65536),
                                        ("ib_send_bw -e", 65536), ("ib_atomic_bw", 8), ("ib_send_lat -c UD", 2)])
def test_perftest_sends_no_doorbell_message(mapped, tool, size):
    before = doorbell_messages(mapped)
    assert perftest.rows(pair(mapped, f"{tool} -F -x 1 -n 1000")[1]) == [(size, 1000)]
    assert doorbell_messages(mapped) == before


def test_the_kernels_doorbells_stay_trapped(mapped):
    before = doorbell_messages(mapped)
    command = f"rping -v -V -C 5 -a {mapped.b.ipv4}"
    assert run_pair(mapped.b, f"{command} -s", mapped.a, f"{command} -c")[1].count("ping data") == 5
    assert all(after > earlier for after, earlier in zip(doorbell_messages(mapped), before))


def test_a_program_that_sleeps_on_events_always_wakes(mapped):
    for output in pair(mapped, "ibv_rc_pingpong -g 1 -e -n 20000"):
        assert "20000 iters" in output


def test_every_byte_of_every_opcode(mapped):
    assert pair(mapped, "verbs-check rc,ud 1 18600")[1].count("every byte right") == 2


def test_errors_flushes_and_srq_events(mapped):
    assert "are right" in mapped.a.run("verbs-edges 1")
