"""Fixtures for the whole-system tests, which scripts/test runs against an installed prefix."""

import os
from pathlib import Path

import pytest

from support.mode import FULL
from vmlab.daemon import Daemon

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def programs():
    return Path(os.environ.get("PVROCE_TEST_PREFIX", ROOT / "build/prefix")) / "bin"


@pytest.fixture(scope="session")
def test_programs():
    return Path(os.environ.get("PVROCE_TEST_PROGRAMS", ROOT / "build/release/tests"))


@pytest.fixture(scope="session")
def full():
    return FULL


@pytest.fixture
def daemon(programs):
    with Daemon(programs, ["--vm", "a", "--vm", "b"]) as started:
        yield started
