"""A server and its client, each a host program or in a guest."""

from contextlib import AbstractContextManager
from typing import Protocol

from .perftest import calibrated, recalibrating


class Running(Protocol):
    def output(self) -> str: ...

    def wait(self, seconds: float = ...) -> str: ...


class Machine(Protocol):
    def run(self, script: str, seconds: float = ...) -> str: ...

    def serve(self, command: str) -> AbstractContextManager[Running]:
        """Returns once the command listens, by TCP or rdma_cm."""


@recalibrating
def run_pair(server: Machine, serve: str, client: Machine, connect: str, seconds: float = 120) -> tuple[str, str]:
    """Gives both outputs."""
    with server.serve(serve) as serving:
        try:
            connected = client.run(f"exec {connect}", seconds)
        except RuntimeError as error:
            raise RuntimeError(f"{error}\nThe server said:\n{serving.output()[-3000:]}") from None
        return serving.wait(seconds), calibrated(connected)
