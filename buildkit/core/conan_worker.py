"""A script that runs Conan without passing buildkit's Python variables on to Conan's builds."""

import os
import runpy
import shlex
import sys
import tempfile
from pathlib import Path


def _hide_variables(scratch: Path) -> None:
    """Remove the variables that this Python has already read from the environment."""
    for name in ("PYTHONPATH", "PYTHONUSERBASE"):
        os.environ.pop(name, None)
    exports = [
        f"export {name}={shlex.quote(os.environ.pop(name))}\n"
        for name in ("LD_LIBRARY_PATH", "PYTHONHOME")
        if name in os.environ
    ]
    if exports:  # recipes start this Python too
        script = f'#!/bin/sh\n{"".join(exports)}exec {shlex.quote(sys.executable)} "$@"\n'
        (python := scratch / "python").write_bytes(os.fsencode(script))
        python.chmod(0o755)
        sys.executable = str(python)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _hide_variables(Path(folder))
        runpy.run_module("conans.conan", run_name="__main__")
