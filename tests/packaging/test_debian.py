"""The package, built in one clean Debian tree and used in another. And a clone, installed to a prefix."""

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.mode import FULL
from vmlab import perftest
from vmlab.host import Namespace

# It takes too long for CI.
__test__ = FULL

ROOT = Path(__file__).parents[2]
PERFTEST = """
    pvroce run -- timeout 60 ib_write_bw -F &
    until ss -Hltn | grep -q .; do sleep 0.1; done
    pvroce run -- timeout 60 ib_write_bw -F 127.0.0.1
    wait $!
"""


def run(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=3000,
                            **options)
    if result.returncode != 0:
        raise RuntimeError(result.stdout[-6000:])
    return result.stdout


def in_clean_tree(release, packages, *hooks):
    mirror = run(ROOT / "scripts/debian-mirror").strip()
    return run("mmdebstrap", "--variant=apt", "--format=null", "--dpkgopt=force-unsafe-io", f"--include={packages}",
               *(f"--customize-hook={hook}" for hook in hooks), release, "/dev/null", mirror)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the checkout as it stands, committed or not."""
    folder = tmp_path_factory.mktemp("origin")
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    run("cp", "-a", "--parents", *names, folder, cwd=ROOT)
    run("sh", "-c", "git init -q && git add . && git -c user.name=test -c user.email=test@invalid commit -qm all",
        cwd=folder)

    def make(place):
        run("git", "clone", "-q", f"file://{folder}", place)
        return place
    return make


@pytest.mark.parametrize("release", ["bookworm", "trixie"])
def test_the_package(clone, tmp_path, release):
    in_clean_tree(release, "debian-archive-keyring", f"copy-in {clone(tmp_path / 'source')} /",
                  'chroot "$1" sh -c "/source/scripts/package && mv /source/build/package/pvroce_*.deb /pvroce.deb"',
                  f"download /pvroce.deb {tmp_path}/pvroce.deb")
    install_and_use(release, tmp_path)


def install_and_use(release, tmp_path):
    as_user = f"setpriv --reuid=65534 --regid=65534 --clear-groups sh -ec {shlex.quote(PERFTEST)}"
    (tmp_path / "use").write_text(f"""
        apt-get -qq -y --no-install-recommends install /pvroce.deb
        systemd-analyze verify --man=no pvroced@nobody.service
        ls /usr/share/man/man1/pvroced.1.gz /usr/share/bash-completion/completions/pvroce
        unshare --net sh -ec {shlex.quote(f"ip link set lo up; {as_user}")}
        # The tree cannot be removed until the daemon has left it.
        flock /tmp/pvroce-65534/daemon.lock true
    """)
    output = perftest.recalibrating(in_clean_tree)(
        release, "perftest,iproute2,systemd", f"copy-in {tmp_path}/pvroce.deb {tmp_path}/use /",
        'chroot "$1" sh -e /use')
    assert perftest.rows(output) == [(65536, 5000)] * 2


def test_a_clone_installs_to_a_prefix(clone, tmp_path):
    source = clone(tmp_path / "source")
    with Namespace() as namespace, tempfile.TemporaryDirectory(dir="/tmp") as home:
        run("meson", "setup", "build", "--prefix", f"{home}/prefix", cwd=source)
        run("ninja", "-C", "build", "-j2", "install", cwd=source)
        shutil.rmtree(source)
        Path(home).chmod(0o1777)
        output = perftest.recalibrating(run)(*namespace.launcher, "sh", "-ec", PERFTEST, cwd="/", env={
            "PATH": f"{home}/prefix/bin:/usr/bin", "PVROCE_RUNTIME_DIR": f"{home}/run"})
    assert perftest.rows(output) == [(65536, 5000)] * 2
