"""Fixtures for every test. Downloads are kept in BUILDKIT_HOME, as they are for users."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from buildkit.core.context import Context
from buildkit.core.files import remove_tree
from tests.support.builds import forget_compiled, new_home

# A shell's background job ignores SIGINT, and so would every child that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Each test would run twice. tests/sandbox/test_cpu.py turns the emulated CPU on.
os.environ["BUILDKIT_QEMU"] = ""
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Give the run a temporary folder that no earlier run has had, and remove it afterwards.

    pytest's own names come back once its folder is gone, while BUILDKIT_HOME remembers projects by
    their paths. A whole run also leaves gigabytes. To keep the files, name a new --basetemp.
    """
    if config.option.basetemp is None:
        folder = config.option.basetemp = tempfile.mkdtemp(prefix="pytest-")
        config.add_cleanup(lambda: remove_tree(Path(folder)))


def pytest_collection_modifyitems(items):
    """Files that compile go first, so that no worker is left with a long one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("toolchain")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture
def events():
    return []


@pytest.fixture
def context(events):
    return Context(listener=events.append)


@pytest.fixture
def other_home(tmp_path_factory):
    """The environment for a second machine: its own toolchains, and nothing compiled.

    Installing those takes long, so all of pytest's workers take turns with one such home.
    """
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    home = folder / "a-longer-path-than-the-usual-home-has"
    with FileLock(folder / "other-home.lock"):
        env = {"BUILDKIT_HOME": home} if home.exists() else new_home(home)
        forget_compiled(env)
        yield env


@pytest.fixture(scope="session")
def cli():
    """Run the real command line. No run may end in a traceback of buildkit's own."""

    # A first run may build musl, LLVM's runtimes and Python, or wait for another that does.
    def run(*arguments, env=None, cwd=None, stdin=None, timeout=3600):
        result = subprocess.run(
            [sys.executable, "-m", "buildkit", *map(str, arguments)],
            env=os.environ | {key: str(value) for key, value in (env or {}).items()},
            cwd=cwd,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert "buildkit/cli/main.py" not in result.stderr, result.stderr
        return result

    return run
