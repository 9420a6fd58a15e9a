"""Sanitizers and valgrind report nothing of a correct program, and still find a real mistake in it."""

import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "programs/under_tools.c"
# The compiler, what goes before the program, a mistake that the tool finds, and its words for that.
TOOLS = {
    "gcc-asan": ("gcc -fsanitize=address", "", "freed", "heap-use-after-free"),
    "clang-asan": ("clang-19 -fsanitize=address", "", "freed", "heap-use-after-free"),
    # gcc 12's run time cannot cope with all of the address layouts of a current kernel.
    "gcc-tsan": ("gcc -fsanitize=thread", "setarch -R", "race", "data race"),
    "clang-tsan": ("clang-19 -fsanitize=thread", "", "race", "data race"),
    "clang-msan": ("clang-19 -fsanitize=memory", "", "unset", "use-of-uninitialized-value"),
    "valgrind": ("gcc", "valgrind -q --error-exitcode=9 --leak-check=full --suppressions=librdmacm.supp", "unset",
                 "depends on uninitialised"),
}
# librdmacm keeps its list of devices for good, with any device, by pointers into the middle of the entries.
SUPPRESSION = "{\nlist\nMemcheck:Leak\nmatch-leak-kinds: possible\nfun:?alloc\nobj:*/librdmacm.so*\n}\n"


@pytest.mark.parametrize("tool", TOOLS)
def test_only_a_real_mistake_is_reported(host, home, tool):
    compiler, launcher, mistake, report = TOOLS[tool]
    program = home / f"for-{tool}"
    if not program.exists():
        subprocess.run([*compiler.split(), "-gdwarf-4", "-Wall", "-Werror", SOURCE, "-libverbs", "-lrdmacm", "-o",
                        program], check=True, timeout=120)
    (home / "librdmacm.supp").write_text(SUPPRESSION)
    before, _, after = host.run(f"! {launcher} {program} {mistake}", 180).partition("every byte right\n")
    assert before == "" and after.count(report) in (1, 2), before + after
    assert "libpvroce" not in after and "rdma" not in after


def test_valgrind_finds_nothing_left_by_a_program_that_uses_no_rdma(copy_host):
    assert copy_host.run("valgrind -q --leak-check=full --show-leak-kinds=all /bin/true") == ""
