"""Testing installed wheels with the user's own command.

Running any command in the target's sandbox.
"""

import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.sandbox.install import split_requests
from buildkit.sandbox.project_copy import copy_project, copy_test_sources, hide_sources
from buildkit.sandbox.sandbox import Sandbox, open_sandbox
from buildkit.sandbox.test import SmokeResult, on_target_cpu, result_of
from buildkit.sandbox.wheels import check_platforms, python_for
from buildkit.target.load import load_profile
from buildkit.target.profile import ProfileRef

PROJECT = "{project}"
DEFAULT_TIMEOUT = 3600.0  # for each step, which may be a whole suite under qemu
# No lost output, and a traceback even after an abort.
_VARIABLES = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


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


@dataclass(frozen=True)
class Step:
    """One program to run. `{project}` is filled in wherever it stands."""

    words: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    folder: str = "."
    """Where it starts."""


@dataclass(frozen=True)
class Command:
    steps: tuple[Step, ...]
    """Each runs only if those before it have passed."""
    copied: tuple[str, ...] = ()
    """The project's files that the working folder gets."""

    @classmethod
    def parse(cls, text: str) -> "Command":
        """Split as by a shell, but nothing else of a shell's has a meaning."""
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise InputError(
                f"The test command cannot be split into words: {str(error).lower()}.",
                f"Correct the quotes in: {text}",
            ) from None
        if not words:
            raise InputError("The test command is empty.", f"Write it like: pytest {PROJECT}/tests")
        if operators := [each for each in words if each in ("&&", "||", ";", "|")]:
            raise InputError(
                f"The test command has '{operators[0]}', but there is no shell on the target.",
                "Give one command, such as a Python script that does all of it.",
            )
        return cls((Step(tuple(words)),))

    @property
    def needs_project(self) -> bool:
        texts = ((*step.words, *step.variables.values(), step.folder) for step in self.steps)
        return bool(self.copied) or any(PROJECT in text for each in texts for text in each)

    def __str__(self) -> str:
        return " && ".join(shlex.join(step.words) for step in self.steps)


def run_test_command(
    command: str | Command,
    profile: ProfileRef,
    *,
    requirements: Sequence[str | Path],
    project: Path | None = None,
    python: str | None = None,
    context: Context | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> SmokeResult:
    """Install the wheel files and requirements for the target, and run `command` there.

    It starts in an empty folder. `{project}` is a copy of `project` without the wheels' source,
    so it imports what was installed. A test that fails is a result; bad input raises.
    """
    context, target = context or Context(), load_profile(profile)
    command = Command.parse(command) if isinstance(command, str) else command
    if command.needs_project and project is None:
        raise InputError(f"There is no project for {PROJECT} to stand for.", "Leave it out.")
    wheels, wanted = split_requests(requirements)
    version = python_for(wheels, target, python)
    check_platforms(wheels, target)

    def run(sandbox: Sandbox, timeout: float) -> SmokeResult:
        if not (project and command.needs_project):
            (sandbox.temporary / "test").mkdir()
            return _run_steps(sandbox, command, timeout)
        # Not in the cache, which CI uploads: a killed run would leave the project's secrets there.
        with tempfile.TemporaryDirectory(prefix="buildkit-test-") as temporary:
            sandbox = replace(sandbox, temporary=Path(temporary).resolve())
            copy, start = sandbox.temporary / "project", sandbox.temporary / "test"
            sandbox = copy_project(context, sandbox, project, copy)
            start.mkdir()
            copy_test_sources(copy, command.copied, start)
            words = [word for step in command.steps for word in (*step.words, step.folder)]
            for folder in (copy, start):
                hide_sources(sandbox, {each.name for each in wheels}, folder, words)
            return _run_steps(sandbox, command, timeout)

    with open_sandbox(context, target, version, wheels, wanted) as sandbox:
        context.step(f"Testing with: {command}")
        return on_target_cpu(context, sandbox, run, timeout)


def _run_steps(sandbox: Sandbox, command: Command, timeout: float) -> SmokeResult:
    output = ""
    for step in command.steps:
        result = result_of(_run(sandbox, step, timeout), sandbox, timeout)
        output += result.output
        if not result.passed:
            break
    return replace(result, output=output)


def _run(sandbox: Sandbox, step: Step, timeout: float) -> process.Completed:
    """Both folders lie in the sandbox's /tmp, so each is seen from the other."""
    here = sandbox.temporary
    there = here if sandbox.weak_loader else Path("/tmp")

    def filled(text: str, top: Path = there) -> str:
        return text.replace(PROJECT, str(top / "project"))

    workdir = (here / "test" / filled(step.folder, here)).resolve()
    if not (workdir.is_dir() and workdir.is_relative_to(here)):
        raise InputError(f"The test has no folder {step.folder} to start in.", "Correct its 'cd'.")
    name = filled(step.words[0], here)
    try:
        start = starter(sandbox, str(workdir / name) if name.startswith(".") else name, here)
    except InputError as error:
        cure = "If a package supplies the command, install that for the test with --with."
        raise InputError(error.cause, f"{error.cure}\n{cure}") from None
    argv = [*(each.replace(str(here), str(there)) for each in start), *map(filled, step.words[1:])]
    variables = _VARIABLES | {key: filled(value) for key, value in step.variables.items()}
    inside = str(there / workdir.relative_to(here))
    with sandbox.invocation(argv, workdir, inside, variables) as (wrapped, env, fds):
        return process.run(wrapped, env=env, cwd=workdir, pass_fds=fds, timeout=timeout)
