"""The paths and memory modes that host programs are tested in."""

import itertools
import zlib

from .mode import FULL


def cells(name):
    """Pairs of a path and a memory mode. Unless the run is full there are two, which `name` chooses."""
    if FULL:
        return list(itertools.product(("direct", "wire"), ("copy", "map")))
    paths = ("direct", "wire") if zlib.crc32(name.encode()) % 2 else ("wire", "direct")
    return list(zip(paths, ("copy", "map")))
