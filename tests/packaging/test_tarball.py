"""The tarball, on a machine that has nothing but perftest."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from vmlab import perftest
from vmlab.host import Namespace

ROOT = Path(__file__).parents[2]


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout


@pytest.fixture(scope="module")
def tree(programs):
    with tempfile.TemporaryDirectory(prefix="pvroce-tree-", dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        output(ROOT / "scripts/tarball", programs.parent, folder / "pvroce.tar.gz")
        (folder / "any folder").mkdir()
        output("tar", "-xf", folder / "pvroce.tar.gz", "-C", folder / "any folder")
        yield folder


def test_it_runs_perftest_as_an_ordinary_user(tree):
    tools = ["/bin/sh", "/bin/sleep", "/bin/grep", "/usr/bin/ib_write_bw"]
    libc = [name for name in output("dpkg-query", "--listfiles", "libc6").split() if re.search(r"gnu/lib.*\.so", name)]
    for name in {*tools, *libc, *re.findall(r"(/\S+) \(0x", output("ldd", *tools))}:
        (tree / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(name, tree / name[1:])
    assert [*tree.glob("[lu]*/**/librte*"), *tree.glob("[lu]*/**/libstdc++*")] == []
    for name in "proc", "sys", "dev", "tmp":
        (tree / name).mkdir()
    job = """
        cd "/any folder/pvroce/bin"
        ./pvroce run -- ib_write_bw -F -R -n 100 &
        until ./pvroce stat --json 2>&1 | grep -q '"cm_listeners": 1'; do sleep 0.1; done
        ./pvroce run -- ib_write_bw -F -R -n 100 127.0.0.1
        wait $!
    """
    # The last namespace takes away the privileges that the mounts needed.
    setup = """
        mount --rbind "$0" "$0" && cd "$0"
        for name in proc sys dev; do mount --rbind /$name $name; done
        mount -t tmpfs none tmp
        mkdir tmp/old && /usr/sbin/pivot_root . tmp/old
        exec tmp/old/usr/bin/unshare --map-user=1000 --map-group=1000 /bin/sh -ec "$1"
    """

    @perftest.recalibrating
    def run():
        with Namespace() as namespace:
            return output(*namespace.launcher, "env", "-i", "PATH=/usr/bin:/bin", "unshare", "-Urm", "sh", "-ec", setup,
                          tree, job)
    assert perftest.rows(run()) == [(65536, 100)] * 2


def test_the_github_action_puts_it_on_the_path(tree, tmp_path):
    step = (ROOT / "action.yml").read_text().rpartition("run: |\n")[2]
    output("env", f"TARBALL={tree}/pvroce.tar.gz", f"RUNNER_TEMP={tmp_path}", f"GITHUB_PATH={tmp_path}/path",
           "bash", "-ec", step)
    assert output((tmp_path / "path").read_text().strip() + "/pvroce", "--version").startswith("pvroce ")


def test_it_needs_no_newer_glibc_than_it_must(tree):
    """Debian 12 has glibc 2.36, and its tarball has to run on Ubuntu 22.04. A later Debian's needs that one's own."""
    files = [path for path in tree.glob("any folder/**/*") if path.is_file() and path.read_bytes()[:4] == b"\x7fELF"]
    needed = max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", output("objdump", "-p", *files)))
    own = int(output("getconf", "GNU_LIBC_VERSION").split(".")[1])
    assert len(files) > 20 and needed <= (35 if own == 36 else own)
