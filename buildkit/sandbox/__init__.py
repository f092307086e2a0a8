"""Running programs on the target's libc and within its limits."""

from buildkit.sandbox.commands import run_in_sandbox
from buildkit.sandbox.test import SmokeResult, run_smoke_test

__all__ = ["SmokeResult", "run_in_sandbox", "run_smoke_test"]
