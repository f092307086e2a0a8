"""Run a build's programs and its PEP 517 backend, with one environment and one log."""

import errno
import os
import re
import shlex
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import build

from buildkit.builder.settings import ConfigSettings
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError, BuildkitError, InputError
from buildkit.core.redaction import mask, redact
from buildkit.explain.failures import SourceMap, step_failure
from buildkit.network.relay import Address
from buildkit.sandbox.build_view import BuildView

_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] (.*)")
_MAKE_STATUS = re.compile(r"\[ *(\d+)%\] (.*)")
# Absolute paths in a program's output: bare or behind -I or -L, and in quotes.
_PATHS = (re.compile(r"(?<![\w.])(?:-[IL])?(/[^\s'\":;,()]+)"), re.compile(r"['\"](/[^'\"\n]+)"))
_READ_ONLY_FIX = (
    "A build cannot write to your home folder, nor install into the system's folders. To let it "
    "write to a folder in your home, pass --allow-path FOLDER."
)
_CATCHING = threading.Lock()  # Python catches the warnings of all threads in one place


@dataclass(frozen=True)
class Runner:
    """Runs programs with the build's environment, logs their output, and reports progress."""

    context: Context
    log: Path
    env: Mapping[str, str] = field(repr=False)
    source: SourceMap | None = None
    secrets: Collection[str] = field(default=(), repr=False)
    """Masked in the log, in progress and in errors."""
    warnings: dict[str, str] = field(default_factory=dict)
    """What to tell the user, once, when a line matches the key."""
    view: BuildView | None = field(default=None, repr=False)
    """What the programs see, where namespaces are allowed."""

    def with_path(self, *folders: Path) -> Self:
        """Return a runner that searches `folders` for programs first."""
        search = os.pathsep.join([*map(str, folders), self.env["PATH"]])
        return self.with_env({"PATH": search})

    def with_env(self, variables: Mapping[str, str]) -> Self:
        return replace(self, env={**self.env, **variables})

    def showing(self, *paths: Path) -> Self:
        """Return a runner whose programs see these paths, even if they lie in the user's home."""
        return replace(self, view=self.view and self.view.showing(*paths))

    def reaching(self, server: Address) -> tuple[Self, Address]:
        """Return a runner whose programs can reach a server, and the address for them to use."""
        if not self.view:
            return self, server
        view, address = self.view.reaching(server)
        return replace(self, view=view), address

    def hidden_advice(self, paths: Iterable[str]) -> str:
        """Say how to allow the first of these paths that the programs cannot see, if any."""
        view = self.view
        if not (path := view and next((it for it in paths if view.hides(Path(it))), None)):
            return ""
        return (
            f"A build cannot see your home folder, and so not {path}. To let it, pass "
            f"--allow-path {shlex.quote(path)}, or a folder above that."
        )

    def attempt(self, argv: process.Argv, cwd: Path | None = None) -> process.Completed:
        """Run a command that may fail, and return how it ended."""
        with self.log.open("a", 1, "utf-8", "replace") as log:

            def follow(line: str) -> None:
                line = mask(line, self.secrets)
                log.write(redact(f"{line}\n"))
                self._follow(line)

            command = "$ " + shlex.join(mask(str(word), self.secrets) for word in argv)
            log.write(redact(f"{command}\n"))
            self.context.output(command)
            run = self.view.run if self.view else process.run
            return run(argv, env=self.env, cwd=cwd, on_line=follow)

    def run(self, step: str, argv: process.Argv, cwd: Path | None = None) -> str:
        """Run a command that must succeed, and return its output. `step` names it in the error."""
        result = self.attempt(argv, cwd)
        if result.ok:
            return result.output
        output = mask(result.output, self.secrets)
        error = step_failure(step, output, self.log, self.source)
        named = dict.fromkeys(path for pattern in _PATHS for path in pattern.findall(output))
        was_refused = self.view and os.strerror(errno.EROFS) in output
        advice = _READ_ONLY_FIX if was_refused else self.hidden_advice(named)
        raise BuildFailedError(error.cause, f"{advice}\n{error.cure}".strip())

    def _follow(self, line: str) -> None:
        self.context.output(line)
        if status := _NINJA_STATUS.match(line):
            self.context.progress(int(status[1]), int(status[2]), status[3][:100])
        elif status := _MAKE_STATUS.match(line):
            self.context.progress(int(status[1]), 100, status[2][:100], is_percent=True)
        for sign in [sign for sign in self.warnings if re.search(sign, line)]:
            self.context.warn(self.warnings.pop(sign))


def with_settings(ours: ConfigSettings, users: ConfigSettings) -> ConfigSettings:
    """Merge a backend's settings. The user's extend a list of ours, and replace anything else."""
    merged = {**ours, **users}
    for key, values in users.items():
        if not isinstance(own := ours.get(key, ""), str):
            merged[key] = [*own, *([values] if isinstance(values, str) else values)]
    return {key: each if isinstance(each, str) else list(each) for key, each in merged.items()}


@contextmanager
def backend_of(
    project: Path, python: Path, runner: Runner, step: str
) -> Iterator[build.ProjectBuilder]:
    """Yield the project's backend. Its hooks go through `runner`, and fail with our errors."""

    def run(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        after_hook.close()
        runner.with_env(extra_environ or {}).run(step, cmd, project)
        after_hook.enter_context(_warnings_into_log(runner))

    try:
        with ExitStack() as after_hook:
            yield build.ProjectBuilder(project, str(python), run)
    except build.BuildException as error:
        raise InputError(str(error), "Correct the project's pyproject.toml.") from error
    except build.BuildBackendException as error:
        if isinstance(error.exception, BuildkitError | OSError):
            raise error.exception from None
        raise BuildFailedError(
            f"{step} failed: {error}", f"The full log is {runner.log}"
        ) from error


@contextmanager
def _warnings_into_log(runner: Runner) -> Iterator[None]:
    """Log a backend's warnings, which are raised again in our process and would be printed."""
    with _CATCHING, warnings.catch_warnings(record=True, action="always") as caught:
        yield
    text = "".join(f"Warning: {each.message}\n" for each in caught)
    with runner.log.open("a", encoding="utf-8") as file:
        file.write(redact(mask(text, runner.secrets)))
