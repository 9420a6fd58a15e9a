"""An ordinary Debian 13 in a folder, and the same as a guest that boots with systemd. It needs root."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from vmlab.guest import SCRIPTS, guest_image

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# It takes jobs as scripts/guest/init does. What is typed before the serial port is open is lost, so that comes first.
JOBS = """[Unit]
After=multi-user.target

[Service]
ExecStartPre=mkdir -p /share
ExecStartPre=mount -t 9p -o trans=virtio,version=9p2000.L,msize=262144 share /share
ExecStart=sh -c 'exec </dev/ttyS0; : >/share/booted; while read -r job; do \\
    (sh /share/$$job.sh </dev/null >/share/$$job.out 2>&1; echo $$? >/share/$$job.status) & done'
"""


def _run(*command):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=3000, env={
        **os.environ, "PATH": PATH, "DEBIAN_FRONTEND": "noninteractive", "TMPDIR": "/tmp"})
    if result.returncode != 0:
        raise RuntimeError(result.stdout[-6000:])
    return result.stdout


class DebianTree:
    boot_arguments = ["-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off cryptomgr.notests "
                                 "systemd.getty_auto=no systemd.wants=jobs.service"]

    def __init__(self, packages):
        self._scratch = tempfile.TemporaryDirectory(prefix="pvroce-debian-")
        self.image = Path(self._scratch.name)
        self.root = self.image / "root"
        mirror = _run(SCRIPTS / "debian-mirror").strip()
        _run("mmdebstrap", "--variant=apt", "--dpkgopt=force-unsafe-io", "--skip=cleanup/apt/lists",
             '--aptopt=APT::Install-Recommends "false"',
             f"--include=systemd-sysv,udev,initramfs-tools,linux-image-amd64,mount,iproute2,zstd,{packages}",
             "trixie", self.root, f"deb {mirror} trixie main", f"deb {mirror} trixie-backports main")
        (self.root / "etc/systemd/system/jobs.service").write_text(JOBS)
        # No service starts outside the guest.
        (self.root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
        (self.root / "usr/sbin/policy-rc.d").chmod(0o755)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._scratch.cleanup()

    def receive(self, file):
        """Gives the copy's path in the tree."""
        shutil.copy(file, self.root)
        return f"/{file.name}"

    def run(self, script):
        return _run("unshare", "--fork", "--pid", "--mount-proc=/proc", f"--root={self.root}", "sh", "-ec", script)

    def write_disk(self):
        """Makes `image` a guest's, from the tree as it stands."""
        (self.image / "tree").symlink_to(guest_image() / "tree")
        shutil.copy(self.root / "vmlinuz", self.image / "kernel")
        shutil.copy(self.root / "initrd.img", self.image / "initrd")
        _run("mke2fs", "-q", "-t", "ext4", "-d", self.root, self.image / "disk", "4G")
