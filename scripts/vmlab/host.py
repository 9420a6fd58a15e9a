"""Host programs under `pvroce run`, in a network namespace of their own."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Optional, Sequence

from .daemon import Daemon, wait_until
from .pairs import run_pair

NOBODY = 65534
BECOME_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


class Namespace:
    """Its commands run as an ordinary user with no capabilities, unless it is `privileged`."""

    def __init__(self, privileged: bool = False, setup: str = "true", beside: Optional["Namespace"] = None) -> None:
        """`setup` is a shell command that runs first, with network privileges.

        One that is `beside` a privileged namespace has the same owner, so that a veth pair can join them.
        """
        self.user: Optional[int] = NOBODY if os.geteuid() == 0 and not privileged else None
        become = BECOME_NOBODY if self.user else []
        mapping = ["--map-root-user"] if privileged else ["--map-current-user", "--keep-caps"]
        unshare = [*beside.launcher, "unshare"] if beside else [*become, "unshare", "--user", *mapping]
        self._holder = subprocess.Popen(
            [*unshare, "--net", "sh", "-c",
             f"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && {setup} && echo ready && "
             "exec setpriv --ambient-caps=-all cat"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
        if self._holder.stdout is None or self._holder.stdout.readline() != b"ready\n":
            raise RuntimeError("`unshare --user --net` failed: this user needs to be allowed user namespaces")
        self.pid = self._holder.pid
        self.launcher: list[str] = [*become, "nsenter", f"--target={self.pid}", "--user", "--net",
                                    "--preserve-credentials"]

    def unprivileged_launcher(self) -> list[str]:
        """For a privileged namespace: runs a command in it as an ordinary user with no capabilities."""
        if os.geteuid() != 0:
            return [*self.launcher, "setpriv", "--bounding-set=-all", "--inh-caps=-all"]
        return ["nsenter", f"--target={self.pid}", "--net", *BECOME_NOBODY]

    def __enter__(self) -> "Namespace":
        return self

    def __exit__(self, *_: object) -> None:
        self._holder.communicate()

    def run(self, script: str) -> str:
        return subprocess.run([*self.launcher, "sh", "-ec", f"PATH=$PATH:/usr/sbin:/sbin\n{script}"],
                              stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout

    def has_tcp_listener(self) -> bool:
        tables = "".join(Path(f"/proc/{self.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
        return re.search(r":0000 0A ", tables) is not None


class Program:
    def __init__(self, command: Sequence[str], environment: dict[str, str], folder: Path) -> None:
        self._command = command
        self._output = tempfile.TemporaryFile()
        self.process = subprocess.Popen(command, env=environment, cwd=folder, stdin=subprocess.DEVNULL,
                                        stdout=self._output, stderr=self._output, start_new_session=True)

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._output.close()

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def output(self) -> str:
        return os.pread(self._output.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait(self, seconds: float = 60) -> str:
        """Gives the output, and raises unless the program succeeds in time."""
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.kill()
        if self.process.returncode != 0:
            raise RuntimeError(f"{self._command[-1]!r} ended with {self.process.returncode}:\n{self.output()[-6000:]}")
        return self.output()


class Host:
    def __init__(self, namespace: Namespace, daemon: Daemon, memory: str = "copy", options: Sequence[str] = (),
                 path: str = "direct") -> None:
        """`memory`, `options` and `path` are for `pvroce run`."""
        self.namespace = namespace
        self.daemon = daemon
        self.memory = memory
        self.options = options
        self.path = path

    def start(self, script: str) -> Program:
        home = self.daemon.folder.parent
        environment = {"PATH": f"{home}:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(home),
                       "PVROCE_RUNTIME_DIR": str(self.daemon.folder)}
        command = [*self.daemon.pvroce, "run", f"--memory={self.memory}", f"--path={self.path}", *self.options,
                   "sh", "-c", script]
        return Program(command, environment, home)

    def run(self, script: str, seconds: float = 60) -> str:
        with self.start(script) as program:
            return program.wait(seconds)

    def await_listener(self, server: Program) -> None:
        wait_until(lambda: server.process.poll() is not None or self.namespace.has_tcp_listener()
                   or self.daemon.counters("pvroce0")["cm_listeners"], "a server to listen")

    def serve(self, command: str) -> Program:
        server = self.start(f"exec {command}")
        try:
            self.await_listener(server)
        except TimeoutError:
            server.kill()
            raise
        return server

    def run_pair(self, serve: str, connect: str, seconds: float = 60) -> tuple[str, str]:
        return run_pair(self, serve, self, connect, seconds)

    def gid_index(self, address: str) -> int:
        found = re.search(rf"GID\[ *(\d+)\]:\s+(::ffff:)?{re.escape(address)},", self.run("ibv_devinfo -v"))
        if found is None:
            raise RuntimeError(f"the host device has no GID {address}")
        return int(found[1])
