"""Runs rdma-core's own test suite."""

import gzip
import re


def unpack(shipped, folder):
    """Debian ships the suite partly gzipped. `folder` has to be named `tests`."""
    folder.mkdir()
    for source in shipped.iterdir():
        if source.is_file():
            text = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
            (folder / source.name.removesuffix(".gz")).write_bytes(text)


def python_in(folder):
    """The command for the Python in a folder that scripts/current-rdma-core has made."""
    prefix = folder / "python"
    return (f"PYTHONHOME={prefix} PYTHONPATH={prefix}/lib/python3/dist-packages "
            f"{folder}/ld.so --library-path {folder}/lib {prefix}/bin/python3")


def run(host, python, folder, names):
    """Fails if any test does. Gives the names of those that passed, and so not of those that were skipped."""
    report = host.run(f"{python} -B {folder}/run_tests.py --dev pvroce0 --gid 0 -v {' '.join(names)}", 600)
    # An explanation of a mistake that a test makes on purpose can arrive in the middle of any line.
    report = re.sub(r"pvroce: .*\n", "", report)
    assert re.search(r"^OK\b", report, re.MULTILINE)
    parts = re.split(r"^test_\w+ \(tests\.([\w.]+)\)", report.rpartition("\n\n-----")[0], flags=re.MULTILINE)
    return {name for name, outcome in zip(parts[1::2], parts[2::2]) if re.search(r"(\.\.\. |\n)ok$", outcome)}
