"""Reads perftest's reports."""

import re


def rows(output):
    """The size and the iteration count of each row of results."""
    return [(int(size), int(count)) for size, count in re.findall(r"^ +(\d+) +(\d+) +\d+\.\d+ ", output, re.MULTILINE)]
