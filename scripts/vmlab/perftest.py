"""Reads perftest's reports, and copes with its clock calibration."""

import functools
import re
from typing import Callable, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")

ATTEMPTS = 5
NOT_CALIBRATED = "Correlation coefficient r^2"
ROW = re.compile(r"^ +(\d+) +(\d+) +\d+\.\d+ ", re.MULTILINE)


def rows(output: str) -> list[tuple[int, int]]:
    """The size and the iteration count of each row of results."""
    return [(int(size), int(count)) for size, count in ROW.findall(output)]


def calibrated(output: str) -> str:
    """Gives the output, or raises. A latency test that could not calibrate its clock succeeds, with `inf` as times."""
    if NOT_CALIBRATED in output:
        raise RuntimeError(output)
    return output


def recalibrating(run: Callable[Arguments, Outcome]) -> Callable[Arguments, Outcome]:
    """Repeats a run in which perftest could not calibrate its clock. Every other failure stands.

    It times a spin loop against gettimeofday(), and gives up if it lost the CPU between the two readings.
    """
    @functools.wraps(run)
    def repeated(*arguments: Arguments.args, **options: Arguments.kwargs) -> Outcome:
        for _ in range(ATTEMPTS - 1):
            try:
                return run(*arguments, **options)
            except RuntimeError as error:
                if NOT_CALIBRATED not in str(error):
                    raise
        return run(*arguments, **options)
    return repeated
