"""What a process holds."""

import os
import re
from pathlib import Path


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def shared_mappings(pid):
    return sum("memfd:" in line for line in Path(f"/proc/{pid}/maps").read_text().splitlines())


def resident_kib(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def private_kib(pid):
    """Leaves out clients' memory, which counts as resident once it has been touched."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
