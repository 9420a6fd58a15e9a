"""The daemon's log goes to a pipe, a socket or a terminal that nobody reads."""

import os
import pty
import re
import socket
import struct
import subprocess

import pytest

from vmlab.daemon import wait_until
from vmlab.host import Namespace

PROTOCOL = 0x7076726300000001
# Each gives a line of over 50 bytes, which together is more than any of the three holds.
COMMANDS = 5000
CHANNELS = {
    "pipe": os.pipe,
    "socket": lambda: [end.detach() for end in socket.socketpair()],
    "terminal": pty.openpty,
}


class Unread:
    def __init__(self, programs, namespace, folder, kind):
        self.folder = folder
        self.pvroce = [*namespace.launcher, programs / "pvroce"]
        self.environment = {**os.environ, "PVROCE_RUNTIME_DIR": str(folder)}
        self.reader, writer = CHANNELS[kind]()
        self.process = subprocess.Popen([*namespace.launcher, programs / "pvroced", "--log-level", "debug"],
                                        env=self.environment, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer)
        os.close(writer)

    def tool(self, *arguments):
        return subprocess.run([*self.pvroce, *arguments], env=self.environment, stdout=subprocess.PIPE, text=True,
                              check=True, timeout=60).stdout

    def fill_log(self):
        wait_until((self.folder / "admin.sock").exists, "the daemon to start")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(20)
            connection.connect(str(self.folder / "host.sock"))
            for _ in range(COMMANDS):
                # An rdma_cm command, which the daemon refuses and traces.
                connection.send(struct.pack("<QI", PROTOCOL, 0x10f).ljust(184, b"\0"))
                assert connection.recv(4096)


@pytest.fixture(params=CHANNELS)
def unread(request, programs, tmp_path):
    with Namespace(privileged=True) as namespace:
        daemon = Unread(programs, namespace, tmp_path / "run", request.param)
        try:
            daemon.fill_log()
            yield daemon
        finally:
            daemon.process.kill()
            daemon.process.wait()
            os.close(daemon.reader)


def test_clients_are_served_and_the_daemon_still_exits(unread, test_programs):
    check = f"{test_programs}/verbs-check rc 0 18600"
    pair = f"{check} & until ss -Hltn | grep -q :18600; do sleep 0.05; done; {check} 127.0.0.1; wait"
    assert unread.tool("run", "sh", "-c", pair).count("every byte right") == 2
    assert "pvroce0" in unread.tool("stat")
    unread.process.terminate()
    assert unread.process.wait(30) == 0


def test_a_reader_that_comes_late_gets_every_line(unread):
    # The daemon waits only so long for its reader, so this one is reading by the time that it stops.
    with subprocess.Popen(["cat"], stdin=unread.reader, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as reader:
        log = reader.stdout.readline()
        unread.process.terminate()
        lines = (log + reader.stdout.read()).decode().splitlines()
    assert unread.process.wait(30) == 0
    assert all(re.match(r"[\d:.]{12} (debug|info|warning): ", line) for line in lines)
    assert sum(line.endswith(": refused") for line in lines) == COMMANDS
    assert lines[-1].endswith("stopped")
