"""Host programs under `pvroce run`, in a network namespace of their own."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Optional, Sequence

from .daemon import Daemon, wait_until
from .perftest import recalibrating

NOBODY = 65534


class Namespace:
    """Its commands run as an ordinary user with no capabilities, unless it is `privileged`."""

    def __init__(self, privileged: bool = False, setup: str = "true") -> None:
        """`setup` is a shell command that runs first, with network privileges."""
        self.user: Optional[int] = NOBODY if os.geteuid() == 0 and not privileged else None
        become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"] if self.user else []
        mapping = ["--map-root-user"] if privileged else ["--map-current-user", "--keep-caps"]
        self._holder = subprocess.Popen(
            [*become, "unshare", "--user", "--net", *mapping, "sh", "-c",
             f"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && {setup} && echo ready && "
             "exec setpriv --ambient-caps=-all cat"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
        if self._holder.stdout is None or self._holder.stdout.readline() != b"ready\n":
            raise RuntimeError("`unshare --user --net` failed: this user needs to be allowed user namespaces")
        self.launcher = [*become, "nsenter", f"--target={self._holder.pid}", "--user", "--net",
                         "--preserve-credentials"]

    def __enter__(self) -> "Namespace":
        return self

    def __exit__(self, *_: object) -> None:
        self._holder.communicate()

    def has_tcp_listener(self) -> bool:
        tables = "".join(Path(f"/proc/{self._holder.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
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
    def __init__(self, namespace: Namespace, daemon: Daemon, memory: str = "copy") -> None:
        self.namespace = namespace
        self.daemon = daemon
        self.memory = memory

    def start(self, script: str) -> Program:
        home = self.daemon.folder.parent
        environment = {"PATH": f"{home}:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(home),
                       "PVROCE_RUNTIME_DIR": str(self.daemon.folder)}
        return Program([*self.daemon.pvroce, "run", f"--memory={self.memory}", "sh", "-c", script], environment, home)

    def run(self, script: str, seconds: float = 60) -> str:
        with self.start(script) as program:
            return program.wait(seconds)

    def await_listener(self, server: Program) -> None:
        wait_until(lambda: server.process.poll() is not None or self.namespace.has_tcp_listener()
                   or self.daemon.counters("pvroce0")["cm_listeners"], "a server to listen")

    @recalibrating
    def run_pair(self, serve: str, connect: str, seconds: float = 60) -> tuple[str, str]:
        """Runs a server, and then its client once the server listens by TCP or rdma_cm. Gives both outputs."""
        with self.start(f"exec {serve}") as server:
            self.await_listener(server)
            try:
                connected = self.run(f"exec {connect}", seconds)
            except RuntimeError as error:
                raise RuntimeError(f"{error}\nThe server said:\n{server.output()[-3000:]}") from None
            return server.wait(seconds), connected
