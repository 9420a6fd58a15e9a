"""VMs and host programs stream checked data through faults and kills. It lasts half an hour, or in CI seconds."""

import contextlib
import itertools
import random
import shutil
import time

from support import resources
from support.mode import FULL
from vmlab.daemon import Daemon, wait_until
from vmlab.guest import PvrdmaGuest, guest_image
from vmlab.host import Host, Namespace

SECONDS = 1800 if FULL else 15
HOST = "192.0.2.100"
# The rate leaves the CPUs to whatever else is being tested.
FAULTS = [f"{fault},rate=50mbit" for fault in (
    "drop=1%", "reorder=2%", "duplicate=2%", "corrupt=1%", "ecn=1%", "drop=3%,reorder=3%,duplicate=3%,corrupt=1%")]


class Soak:
    def __init__(self, stack, namespace, daemon, load):
        self.stack, self.daemon, self.load = stack, daemon, load
        self.random = random.Random(8)
        self.ports = itertools.cycle(range(18600, 19600))
        self.machines = {mode: Host(namespace, daemon, mode) for mode in ("copy", "map")}
        self.gid = self.machines["copy"].gid_index(HOST)
        self.checked = self.killed = 0
        self.boot("a", "b")

    def boot(self, *names):
        for name in names:
            guest = self.machines[name] = PvrdmaGuest(guest_image(), self.daemon, name, 1 + "ab".index(name))
            self.stack.enter_context(guest)
            shutil.copy(self.load, guest.share)
        for job in [self.machines[name].bring_up() for name in names]:
            job.wait(600)

    def start_stream(self, running, names, seconds):
        size, port = self.random.choice([1, 64, 4096, 65536, 300_001]), next(self.ports)

        def start(name, server=""):
            machine = self.machines[name]
            program, gid = (self.load, self.gid) if isinstance(machine, Host) else ("verbs-load", 1)
            return running.enter_context(machine.start(f"exec {program} stream {size} {seconds} {gid} {port} {server}"))

        server = self.machines[names[0]]
        jobs = [start(names[0])]
        shell = server.namespace if isinstance(server, Host) else server
        shell.run(f"until ss -Hltn 'sport = {port}' | grep -q .; do sleep 0.1; done")
        return [*jobs, start(names[1], getattr(server, "ipv4", HOST))]

    def round(self, doomed_guest=None):
        """One stream runs to its end, beside another that is killed."""
        self.daemon.tool("fault", f"{self.random.choice(FAULTS)},seed={self.random.randrange(1 << 30)}")
        spared = [name for name in self.machines if name != doomed_guest]
        with contextlib.ExitStack() as running:
            lasting = self.start_stream(running, self.random.choices(spared, k=2), 4)
            with contextlib.ExitStack() as killing:
                doomed = self.start_stream(killing, [self.random.choice(spared), doomed_guest or "map"], 60)
                time.sleep(2 * self.random.random())
                assert "a wrong byte" not in doomed[1].output()
                if doomed_guest:
                    self.machines[doomed_guest].process.kill()
                    self.machines[doomed_guest].process.wait()
            self.killed += 1
            assert float([job.wait(300) for job in lasting][1].splitlines()[-1]) > 0
            self.checked += 1
        if doomed_guest:
            self.boot(doomed_guest)

    def holdings(self):
        def at_rest():
            devices = self.daemon.status()["devices"]
            return devices[0]["connections"] == 0 and [device["qps"] for device in devices] == [1, 1, 1]

        wait_until(at_rest, "the clients to be cleared away", 120)
        pid = self.daemon.process.pid
        return resources.descriptors(pid), resources.shared_mappings(pid), resources.private_kib(pid)


def test_no_wrong_byte_and_no_growth(programs, test_programs):
    arguments = ["--vm", "a", "--vm", "b,doorbell=mapped", "--tap", "roce0"]
    with (Namespace(privileged=True) as namespace, Daemon(programs, arguments, launcher=namespace.launcher) as daemon,
          contextlib.ExitStack() as stack):
        namespace.run(f"ip link set roce0 mtu 9000; ip address add {HOST}/24 dev roce0")
        soak = Soak(stack, namespace, daemon, test_programs / "verbs-load")
        start = time.monotonic()
        warm = None
        for number in itertools.count(1):
            soak.round("ab"[number // 20 % 2] if number % 20 == 2 else None)
            if warm is None and time.monotonic() - start > SECONDS / 6:
                warm = soak.holdings()
            if time.monotonic() - start > SECONDS and number >= 2:
                break
        end = soak.holdings()
        print(f"{soak.checked} streams checked, {soak.killed} killed; fds, mappings and KiB: {warm}, then {end}")
        assert end[:2] == warm[:2]
        # The allocator's and the workers' own slack. A leak of 4 KiB for each client would be more, in a full run.
        assert end[2] - warm[2] < 2048
