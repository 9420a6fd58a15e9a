"""Whatever a release has offered to scripts and programs still works."""

import re
import subprocess
from pathlib import Path

import pytest

from vmlab.daemon import Daemon
from vmlab.host import Namespace

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/data/released"
CONFIG = RELEASED / "config-v1.toml"
JSON_TYPES = {"number": (int, float), "str": (str,), "bool": (bool,)}


def released(kind):
    lines = [line.split(" ", 1) for line in (RELEASED / "surface.txt").read_text().splitlines()]
    items = {item for each, item in lines if each == kind}
    assert items
    return items


@pytest.fixture
def configured(programs):
    with Namespace(privileged=True) as namespace:
        with Daemon(programs, ["--config", str(CONFIG)], launcher=namespace.launcher) as daemon:
            yield daemon


def test_every_kind_of_line_has_a_test():
    kinds = {line.split()[0] for line in (RELEASED / "surface.txt").read_text().splitlines()}
    assert kinds == {"config", "fault", "flag", "json", "metric", "symbol"}


def test_flags(programs):
    offered = set()
    for command in {item.rpartition(" ")[0] for item in released("flag")}:
        program, *words = command.split()
        text = subprocess.check_output([programs / program, *words, "--help"], text=True, timeout=30)
        offered |= {f"{command} {flag}" for flag in re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text)}
    assert released("flag") - offered == set()


def test_symbols_and_their_versions(programs):
    library = programs.parent / "lib/pvroce/libpvroce-preload.so"
    table = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    assert released("symbol") - set(table.split()) == set()


def values_at(value, path):
    """The path is as jq writes it: `.devices[].name` gives each device's name."""
    values = [value]
    for step in re.findall(r"\w+|\[]", path):
        values = [inner for each in values for inner in each] if step == "[]" else [each.get(step) for each in values]
    return [each for each in values if each is not None]


def test_json_fields_and_their_types(configured):
    status = configured.status()
    for path, kind in map(str.split, released("json")):
        values = values_at(status, path)
        assert values and all(type(value) in JSON_TYPES[kind] for value in values), path


def test_metrics_and_their_types(configured):
    text = configured.tool("stat", "--prometheus")
    for name, kind in map(str.split, released("metric")):
        assert f"# TYPE {name} {kind}\n" in text
        assert re.search(rf"^{name}[ {{]", text, re.MULTILINE), name


def test_faults(configured):
    for spec in released("fault"):
        configured.tool("fault", spec)


def test_the_config_file(configured):
    listed = {f"vm {line.split()[0]}" for line in configured.tool("vm", "list").splitlines()[1:]}
    assert listed == released("config")
    db, web = configured.counters("db"), configured.counters("web")
    assert (db["mac"], db["mtu"], db["doorbell"], web["doorbell"]) == ("02:00:00:00:00:01", 1024, "trapped", "mapped")


def test_the_keys_that_the_config_file_shows_in_comments(programs, tmp_path):
    text = re.sub(r"^# (?=[\w-]+ = )", "", CONFIG.read_text(), flags=re.MULTILINE)
    # This machine may lack those CPUs, and other daemons may be running on it.
    text = text.replace('"-l", "2,3"', '"--lcores=0@0,1@0", "--no-shconf", "--no-telemetry"')
    (tmp_path / "config").write_text(text)
    with (Namespace(privileged=True, setup="ip link add eth0 up type veth peer far") as namespace,
          Daemon(programs, ["--config", str(tmp_path / "config")], launcher=namespace.launcher) as daemon):
        assert (daemon.status()["poll_cores"], daemon.status()["uplink"]["name"]) == (2, "eth0")
        assert "roce0" in namespace.run("ip -o link")


def test_vendor_err_numbers():
    """A completion carries the value of its `Cause`, which tests/host/test_rdma_core.py sees from a program."""
    numbers = map(str.split, (RELEASED / "vendor-errors.txt").read_text().splitlines())
    source = "".join(f"static_assert(static_cast<int>(pvroce::Cause::{name}) == {number});\n"
                     for number, name in numbers)
    subprocess.run(["g++", "-std=c++20", "-fsyntax-only", "-include", ROOT / "emu/base/cause.hpp", "-xc++", "-"],
                   input=source, text=True, check=True, timeout=120)
