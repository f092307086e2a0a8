"""The target's variables reach the target's programs, and none of this machine's."""

import pytest

from buildkit import load_profile
from buildkit.sandbox.sandbox import open_sandbox

pytestmark = pytest.mark.toolchain


@pytest.mark.parametrize("profile", ["manylinux_2_17", "manylinux_2_28-aarch64"])
def test_only_the_command_sees_them(context, tmp_path, profile):
    # Each loader that sees this complains once.
    variables = {"LD_PRELOAD": "/absent.so", "LIST": "a,b=c d"}
    with open_sandbox(context, load_profile(profile), "3.13", [], []) as sandbox:
        argv = [sandbox.python_inside, "-c", "import os; print(os.environ['LIST'])"]
        output = sandbox.run(argv, tmp_path, variables=variables).output
    assert (output.count("/absent.so"), output.splitlines()[-1]) == (1, "a,b=c d")
