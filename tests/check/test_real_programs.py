"""Programs that we did not write have no finding but their real ones, and pass under late timing."""

import re

import pytest

from support.checking import TESTS, run, strictly, with_options
from support.mode import FULL
from vmlab import perftest

ADDRESS = "192.0.2.1"
UCX = "env UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=pvroce0:1"
MPIRUN = "mpirun -n 2 --oversubscribe --bind-to none --mca btl self"
# `fi_pingpong -e rdm` would be simpler for libfabric's rxm, but it has a race of its own as it ends (docs/programs.md).
MPI_TRANSPORTS = {"ucx": f"{UCX} {MPIRUN} --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any",
                  "rxm": f"{MPIRUN} --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm'"}


def pair(command, success):
    return command, f"{command} {ADDRESS}", success


PERFTEST = [f"ib_{verb}_{kind}" for verb in ("write", "read", "send", "atomic") for kind in ("bw", "lat")] + [
    "ib_send_bw -R", "ib_send_bw -b", "ib_write_bw -b -q 4", "ib_read_bw -b", "ib_send_lat -e", "ib_read_lat -e",
    "ib_send_bw --use-srq", "ib_send_lat -c UD", "ib_write_lat -s 4096"]
PINGPONGS = ["rc_pingpong -c", "rc_pingpong -e -N", "uc_pingpong -c", "ud_pingpong -c", "srq_pingpong -c -e"]
# The server, the client, and what the client prints if all went well.
PAIRS = {
    **{tool: pair(f"{tool} -n 200", perftest.ROW) for tool in PERFTEST},
    **{tool: pair(f"ibv_{tool} -g 0 -n 200", "200 iters") for tool in PINGPONGS},
    "rping": (f"rping -s -V -S 65000 -C 10 -a {ADDRESS}", f"rping -c -v -V -S 65000 -C 10 -a {ADDRESS}", "rdma-ping-9"),
    **{f"ucx {test}": (f"{UCX} ucx_perftest", f"{UCX} ucx_perftest {ADDRESS} -t {test} -n 200 -w 10", "Final:")
       for test in ("tag_bw -s 65536", "tag_lat", "ucp_get -s 4096")},
    "libfabric msg": pair("fi_pingpong -p verbs -e msg -c -S 65536 -I 100", "64k +100 +=100"),
    "byte checks": pair("verbs-check rc,uc,ud 0 18600", r"(?s)(operations, every byte right.*){3}"),
}
IN_CI = ["ib_write_lat", "ib_read_bw", "ib_send_bw -R", "rc_pingpong -e -N", "srq_pingpong -c -e", "rping",
         "ucx tag_bw -s 65536", "libfabric msg", "byte checks"]
NAMES = list(PAIRS) if FULL else IN_CI
SEEDS = range(10 if FULL else 1)


def assert_passes(host, name):
    serve, connect, success = PAIRS[name]
    outputs = host.run_pair(serve, connect, 120)
    assert re.search(success, outputs[1]) and "invalid data" not in "".join(outputs), outputs


@pytest.mark.parametrize("name", NAMES)
def test_no_false_finding(host, name):
    has_real_findings = "ucx" in name or "-R" in name
    assert_passes(strictly(host) if has_real_findings else with_options(host, "--check"), name)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", NAMES)
def test_late_timing(host, name, seed):
    assert_passes(with_options(host, f"--timing=late,seed={seed}"), name)


@pytest.mark.parametrize("seed", [None, *SEEDS])
@pytest.mark.parametrize("transport", MPI_TRANSPORTS)
def test_open_mpi(host, build, transport, seed):
    program = build("all-reduce", "/usr/bin/mpicc -g", [TESTS / "programs/all_reduce.c"])
    checked = strictly(host) if transport == "ucx" else with_options(host, "--check")
    chosen = checked if seed is None else with_options(host, f"--timing=late,seed={seed}")
    assert chosen.run(f"{MPI_TRANSPORTS[transport]} ./{program}", 120).count("of 2: 0 wrong") == 2


def test_perftest_really_writes_to_its_posted_receive(host):
    test = "ib_send_bw -R -n 50"
    outcome = run(host, f"{test} & until {test} {ADDRESS}; do sleep 0.1; done; wait", "--check")
    assert "target-written" in outcome.problems


@pytest.mark.parametrize("compiler, launcher", [
    ("clang-19 -fsanitize=thread", ""), ("clang-19 -fsanitize=memory", ""), ("gcc", "valgrind -q --error-exitcode=9"),
], ids=["tsan", "msan", "valgrind"])
def test_other_tools_report_nothing_of_the_checker(host, build, compiler, launcher):
    program = build(f"under-{compiler[-3:]}", f"{compiler} -gdwarf-4", [TESTS / "programs/under_tools.c"])
    outcome = run(host, f"{launcher} ./{program} none", "--check", "--timing=late")
    assert (outcome.status, outcome.output) == (0, "every byte right\n")
