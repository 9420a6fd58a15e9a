"""Resource limits and page sizes that a program cannot set for itself. tests/verbs has those that it can."""

import subprocess
from pathlib import Path

from vmlab.daemon import Daemon
from vmlab.host import Host

LARGE_PAGES = Path(__file__).parents[1] / "programs/large_pages.c"


def test_a_daemon_refuses_only_what_exceeds_its_file_size_limit(namespace, home):
    with Daemon(home / "prefix/bin", [], home / "small-files",
                [*namespace.launcher, "prlimit", f"--fsize={8 << 20}"]) as daemon:
        output = Host(namespace, daemon).run("host-tests --gtest_filter=Prepared.TheDaemonsFilesAreLimitedTo8MiB")
        assert "PASSED  ] 1 test" in output
        assert "start it with a higher `ulimit -f`" in output


def test_a_daemon_with_no_room_for_a_capture_lives_on(programs):
    with Daemon(programs) as daemon:
        subprocess.run(["prlimit", f"--pid={daemon.process.pid}", "--fsize=65536"], check=True)
        capture = subprocess.run([*daemon.pvroce, "capture", "-w", "/dev/null"], env=daemon.environment,
                                 stderr=subprocess.PIPE, text=True, timeout=20)
        assert capture.returncode != 0
        assert "File too large" in capture.stderr
        assert daemon.status()["pid"] == daemon.process.pid


def test_a_program_with_a_file_size_limit_works(host):
    assert "PASSED  ] 1 test" in host.run("ulimit -f 1000; host-tests --gtest_filter=Process.AnOpenContext*")


def test_the_library_asks_for_the_kernels_page_size(copy_host, home):
    library = home / "liblarge-pages.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, LARGE_PAGES], check=True)
    command = f"LD_PRELOAD=$LD_PRELOAD:{library} host-tests --gtest_filter=Prepared.TheKernelsPagesHave64KiB"
    assert "PASSED  ] 1 test" in copy_host.run(command)
