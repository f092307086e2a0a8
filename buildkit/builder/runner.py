"""Running build steps: one environment, one log, and their progress passed on."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.explain.failures import SourceMap, step_failure

_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] (.*)")
_MAKE_STATUS = re.compile(r"\[ *(\d+)%\] (.*)")


@dataclass(frozen=True)
class Runner:
    context: Context
    log: Path
    env: Mapping[str, str]
    source: SourceMap | None = None
    warnings: dict[str, str] = field(default_factory=dict)
    """What to tell the user, once, when a line matches the key."""

    def with_path(self, *folders: Path) -> Self:
        """The same, with `folders` searched for programs first."""
        search = os.pathsep.join([*map(str, folders), self.env["PATH"]])
        return self.with_env({"PATH": search})

    def with_env(self, variables: Mapping[str, str]) -> Self:
        return replace(self, env={**self.env, **variables})

    def attempt(self, argv: process.Argv, cwd: Path | None = None) -> process.Completed:
        self.context.output(f"$ {shlex.join(map(str, argv))}")
        return process.run(argv, env=self.env, cwd=cwd, log=self.log, on_line=self._follow)

    def run(self, step: str, argv: process.Argv, cwd: Path | None = None) -> str:
        """Run a command that must succeed, and return its output. `step` names it in the error."""
        result = self.attempt(argv, cwd)
        if not result.ok:
            raise step_failure(step, result.output, self.log, self.source)
        return result.output

    def _follow(self, line: str) -> None:
        self.context.output(line)
        if status := _NINJA_STATUS.match(line):
            self.context.progress(int(status[1]), int(status[2]), status[3][:100])
        elif status := _MAKE_STATUS.match(line):
            self.context.progress(int(status[1]), 100, status[2][:100])
        for sign in [sign for sign in self.warnings if re.search(sign, line)]:
            self.context.warn(self.warnings.pop(sign))
