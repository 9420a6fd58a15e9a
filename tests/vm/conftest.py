"""Two guests with mapped doorbells, and the host on their switch. The second has a disk that outlives it."""

import shutil

import pytest

from vmlab.daemon import Daemon
from vmlab.guest import PvrdmaGuest, guest_image
from vmlab.host import Host, Namespace


class MappedLab:
    HOST = "192.0.2.100"

    def __init__(self, namespace, daemon, disk):
        self.daemon, self.disk = daemon, disk
        self.host = Host(namespace, daemon)
        namespace.run(f"ip link set roce0 mtu 9000; ip address add {self.HOST}/24 dev roce0")
        self.a = PvrdmaGuest(guest_image(), daemon, "a", 1)
        self.boot_b()

    def boot_b(self):
        self.b = PvrdmaGuest(guest_image(), self.daemon, "b", 2, ["-drive", f"file={self.disk},format=raw,if=virtio"])


@pytest.fixture(scope="session")
def mapped(programs, test_programs, tmp_path_factory):
    disk = tmp_path_factory.mktemp("target") / "disk"
    disk.write_bytes(bytes(64 << 20))
    arguments = ["--vm", "a,doorbell=mapped", "--vm", "b,doorbell=mapped", "--tap", "roce0"]
    with Namespace(privileged=True) as namespace, Daemon(programs, arguments, launcher=namespace.launcher) as daemon:
        lab = MappedLab(namespace, daemon, disk)
        try:
            for job in [lab.a.bring_up(), lab.b.bring_up()]:
                job.wait()
            for guest in lab.a, lab.b:
                for name in "verbs-check", "verbs-edges":
                    shutil.copy(test_programs / name, guest.share)
            yield lab
        finally:
            lab.a.kill()
            lab.b.kill()
