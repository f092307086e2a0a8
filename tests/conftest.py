"""Fixtures for every test. Downloads are kept in BUILDKIT_HOME, as they are for users."""

import os
import signal
import subprocess
import sys

import pytest
from hypothesis import settings

from buildkit.core.context import Context

# A shell's background job ignores SIGINT, and so would every child that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100
)
settings.load_profile("seeded")


@pytest.fixture
def events():
    return []


@pytest.fixture
def context(events):
    return Context(listener=events.append)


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
        assert "buildkit/cli/app.py" not in result.stderr, result.stderr
        return result

    return run
