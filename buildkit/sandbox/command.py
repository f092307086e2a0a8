"""Running any command in the target's sandbox."""

import os
from collections.abc import Sequence
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.sandbox.dependencies import split_requests
from buildkit.sandbox.environment import Sandbox, open_sandbox
from buildkit.sandbox.wheels import check_platforms, python_for
from buildkit.targets.loading import load_profile
from buildkit.targets.profile import ProfileRef


def run_in_sandbox(
    command: Sequence[str],
    profile: ProfileRef,
    *,
    requirements: Sequence[str | Path] = (),
    python: str | None = None,
    context: Context | None = None,
) -> int:
    """Run `command` on the caller's terminal and in its working folder; return its exit code.

    `requirements` are wheel files or requirements to install first.
    """
    context = context or Context()
    target = load_profile(profile)
    if not command:
        raise InputError("No command was given.", "Put it after --, as in: -- python train.py")
    wheels, wanted = split_requests(requirements)
    version = python_for(wheels, target, python)
    check_platforms(wheels, target)
    workdir = Path.cwd()
    with open_sandbox(context, target, version, wheels, wanted) as sandbox:
        argv = [*starter(sandbox, command[0], workdir), *command[1:]]
        with sandbox.invocation(argv, workdir, str(workdir)) as (wrapped, env, fds):
            context.note(f"Running {sandbox.describe()}.")
            return process.run_attached(wrapped, env=env, pass_fds=fds).returncode


def starter(sandbox: Sandbox, name: str, workdir: Path) -> list[str]:
    """The full path that starts `name`. Inside, every mistake here would read "No such file"."""
    program, inside = _locate(sandbox, name, workdir)
    with program.open("rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"#!") and b"python" in first_line:
        return [sandbox.python_inside, str(inside)]  # there is no /usr/bin/env
    if not first_line.startswith(b"\x7fELF") or not os.access(program, os.X_OK):
        raise InputError(
            f"{name} is not an executable program, and the sandbox has no shell.",
            "Run a Python script as: python SCRIPT",
        )
    loader = facts_of(program).interpreter
    is_python = program.samefile(sandbox.prefix / "bin/python")
    if loader and loader != sandbox.system.interpreter and not is_python:
        raise CheckFailedError(
            f"{name} asks for the loader {loader}, but the target's is "
            f"{sandbox.system.interpreter}.",
            "Link it with the toolchain from 'buildkit render'.",
        )
    return [str(inside)]


def _locate(sandbox: Sandbox, name: str, workdir: Path) -> tuple[Path, Path]:
    """The program's path here, and in the sandbox."""
    programs = sandbox.prefix / "bin"
    if Path(name).is_relative_to(sandbox.prefix_inside):
        program = sandbox.prefix / Path(name).relative_to(sandbox.prefix_inside)
    else:
        program = workdir / name if "/" in name else programs / name
    program = Path(os.path.realpath(program))
    if program.is_file():
        if program.is_relative_to(sandbox.prefix):
            return program, sandbox.prefix_inside / program.relative_to(sandbox.prefix)
        if program.is_relative_to(workdir):
            return program, program
    available = ", ".join(sorted(path.name for path in programs.iterdir()))
    raise InputError(
        f"The sandbox has no command '{name}'.",
        f"It has {available}, and programs in the working folder, written like ./program.",
    )
