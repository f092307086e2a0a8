"""Run the user's own commands in the sandbox: `buildkit run`, and a test command."""

import os
import shlex
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from buildkit.binary.elf import read_elf_tables
from buildkit.binary.wheel import Wheel
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.process import Completed
from buildkit.sandbox.install import choose_packages
from buildkit.sandbox.project_copy import copy_project, copy_test_sources, hide_sources
from buildkit.sandbox.sandbox import Sandbox, open_sandbox
from buildkit.sandbox.test import SmokeResult, Test, until_failure
from buildkit.target.load import load_profile
from buildkit.target.profile import ProfileRef

PROJECT = "{project}"
COMMAND_TIMEOUT = 3600.0  # for each step, which may be a whole suite under qemu
# No lost output, and a traceback even after an abort.
_VARIABLES = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


@dataclass(frozen=True)
class Step:
    """One program of a test command. `{project}` is filled in wherever it stands."""

    words: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    folder: str = "."
    """The folder that it starts in."""


@dataclass(frozen=True)
class Command:
    """A test command, as --test-command or cibuildwheel's settings give it."""

    steps: tuple[Step, ...]
    """Each runs only if those before it have passed."""
    copied: tuple[str, ...] = ()
    """The project's files that the working folder gets."""

    @classmethod
    def parse(cls, text: str) -> "Command":
        """Split `text` into words as a shell would. No other syntax of a shell is supported."""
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


def run_in_sandbox(
    command: Sequence[str],
    profile: ProfileRef,
    *,
    requirements: Sequence[str | Path | Wheel] = (),
    python: str | None = None,
    context: Context | None = None,
) -> int:
    """Run `command` on the caller's terminal and in its working folder; return its exit code.

    `requirements` are wheel files or requirements to install first.
    """
    context = context or Context()
    target = load_profile(profile, python=python)
    if not command:
        raise InputError("No command was given.", "Put it after --, as in: -- python train.py")
    workdir = Path.cwd()
    with open_sandbox(context, target, *choose_packages(requirements, target, python)) as sandbox:
        argv = [*resolve_command(sandbox, command[0], workdir), *command[1:]]
        context.note(f"Running {sandbox.describe()}.")
        return sandbox.run(argv, workdir, str(workdir), attached=True).returncode


def run_test_command(
    command: str | Command,
    profile: ProfileRef,
    *,
    requirements: Sequence[str | Path | Wheel],
    project: Path | None = None,
    python: str | None = None,
    context: Context | None = None,
    timeout: float = COMMAND_TIMEOUT,
) -> SmokeResult:
    """Install the wheel files and requirements for the target, and run `command` there.

    It starts in an empty folder. `{project}` is a copy of `project` without the wheels' source,
    so it imports what was installed. A test that fails is a result; bad input raises.
    """
    context, target = context or Context(), load_profile(profile, python=python)
    command = Command.parse(command) if isinstance(command, str) else command
    if command.needs_project and project is None:
        raise InputError(f"There is no project for {PROJECT} to stand for.", "Leave it out.")
    version, wheels, wanted = choose_packages(requirements, target, python)
    test = CommandTest(command, project, {each.project for each in wheels})
    with open_sandbox(context, target, version, wheels, wanted) as sandbox:
        context.step(f"Testing with: {command}", phase="testing")
        return test.run(context, sandbox, timeout)


@dataclass(frozen=True)
class CommandTest(Test):
    """Runs a test command in /tmp/test, with a copy of the project in /tmp/project."""

    command: Command
    project: Path | None
    wheel_names: Collection[str]
    """The distributions whose source is taken out of the project's copy."""

    def attempt(self, context: Context, sandbox: Sandbox, timeout: float) -> SmokeResult:
        with self._folders(context, sandbox) as prepared:
            runs = (_run_step(prepared, step, timeout) for step in self.command.steps)
            return self.judge(until_failure(runs), prepared, timeout)

    @contextmanager
    def _folders(self, context: Context, sandbox: Sandbox) -> Iterator[Sandbox]:
        """Yield a sandbox whose /tmp has the working folder, and the project if that is needed."""
        if not (self.project and self.command.needs_project):
            (sandbox.temporary / "test").mkdir()
            yield sandbox
            return
        # Not in the cache, which CI uploads: a killed run would leave the project's secrets there.
        with tempfile.TemporaryDirectory(prefix="buildkit-test-") as temporary:
            sandbox = replace(sandbox, temporary=Path(temporary).resolve())
            copy, workdir = sandbox.temporary / "project", sandbox.temporary / "test"
            sandbox = copy_project(context, sandbox, self.project, copy)
            workdir.mkdir()
            copy_test_sources(copy, self.command.copied, workdir)
            words = [word for step in self.command.steps for word in (*step.words, step.folder)]
            for folder in (copy, workdir):
                hide_sources(sandbox, self.wheel_names, folder, words)
            yield sandbox


def _run_step(sandbox: Sandbox, step: Step, timeout: float) -> Completed:
    """Run one program of a test command, with `{project}` filled in."""
    outside, inside = sandbox.temporary, sandbox.temporary_inside

    def filled(text: str, temporary: Path = inside) -> str:
        return text.replace(PROJECT, str(temporary / "project"))

    workdir = (outside / "test" / filled(step.folder, outside)).resolve()
    if not (workdir.is_dir() and workdir.is_relative_to(outside)):
        raise InputError(f"The test has no folder {step.folder} to start in.", "Correct its 'cd'.")
    name = filled(step.words[0], outside)
    fix = "If a package supplies the command, install that for the test with --with."
    start = resolve_command(sandbox, str(workdir / name) if name[:1] == "." else name, outside, fix)
    argv = [each.replace(str(outside), str(inside)) for each in start]
    argv += map(filled, step.words[1:])
    variables = _VARIABLES | {key: filled(value) for key, value in step.variables.items()}
    workdir_inside = str(inside / workdir.relative_to(outside))
    return sandbox.run(argv, workdir, workdir_inside, variables=variables, timeout=timeout)


def resolve_command(sandbox: Sandbox, name: str, workdir: Path, *fixes: str) -> list[str]:
    """Return the arguments that start the program `name` in the sandbox.

    This fails with the real reason, and `fixes`, where the sandbox would say only "No such file".
    """
    if not (found := _locate(sandbox, name, workdir)):
        available = ", ".join(sorted(each.name for each in (sandbox.prefix / "bin").iterdir()))
        fix = f"It has {available}, and programs in the working folder, written like ./program."
        raise InputError(f"The sandbox has no command '{name}'.", "\n".join([fix, *fixes]))
    program, inside = found
    with program.open("rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"#!") and b"python" in first_line:
        return [sandbox.python_inside, str(inside)]  # there is no /usr/bin/env
    if not first_line.startswith(b"\x7fELF") or not os.access(program, os.X_OK):
        raise InputError(
            f"{name} is not an executable program, and the sandbox has no shell.",
            "\n".join(["Run a Python script as: python SCRIPT", *fixes]),
        )
    loader = read_elf_tables(program).interpreter
    is_python = program.samefile(sandbox.prefix / "bin/python")
    if loader and loader != sandbox.system.interpreter and not is_python:
        raise CheckFailedError(
            f"{name} asks for the loader {loader}, but the target's is "
            f"{sandbox.system.interpreter}.",
            "Link it with the toolchain from 'buildkit render'.",
        )
    return [str(inside)]


def _locate(sandbox: Sandbox, name: str, workdir: Path) -> tuple[Path, Path] | None:
    """Return a program's path outside the sandbox and inside it, or None if it is not there."""
    if Path(name).is_relative_to(sandbox.prefix_inside):
        program = sandbox.prefix / Path(name).relative_to(sandbox.prefix_inside)
    else:
        program = workdir / name if "/" in name else sandbox.prefix / "bin" / name
    program = Path(os.path.realpath(program))
    if program.is_file():
        if program.is_relative_to(sandbox.prefix):
            return program, sandbox.prefix_inside / program.relative_to(sandbox.prefix)
        if program.is_relative_to(workdir):
            return program, program
    return None
