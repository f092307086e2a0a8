"""Running build steps: one environment, one log, and their progress passed on."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.redaction import redact
from buildkit.explain.failures import SourceMap, step_failure

_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] (.*)")
_MAKE_STATUS = re.compile(r"\[ *(\d+)%\] (.*)")
_DISTINCTIVE = 8  # a text of this length does not turn up inside other words by chance


def mask(text: str, secrets: Collection[str]) -> str:
    """Replace each secret in a program's output, and each VALUE of a KEY=VALUE inside one."""
    parts = {line.strip() for each in secrets for line in each.splitlines()} - {""}
    parts |= {
        it
        for each in secrets
        for it in re.findall(rf"""=["']?([^\s"';]{{{_DISTINCTIVE},}})""", each)
    }
    for part in sorted(parts, key=len, reverse=True):
        if len(part) >= _DISTINCTIVE:
            text = text.replace(part, "****")
        elif part in text:
            text = re.sub(rf"(?<!\w){re.escape(part)}(?!\w)", "****", text)
    return text


@dataclass(frozen=True)
class Runner:
    context: Context
    log: Path
    env: Mapping[str, str] = field(repr=False)
    source: SourceMap | None = None
    secrets: Collection[str] = field(default=(), repr=False)
    """Masked in the log, in progress and in errors."""
    warnings: dict[str, str] = field(default_factory=dict)
    """What to tell the user, once, when a line matches the key."""

    def with_path(self, *folders: Path) -> Self:
        """The same, with `folders` searched for programs first."""
        search = os.pathsep.join([*map(str, folders), self.env["PATH"]])
        return self.with_env({"PATH": search})

    def with_env(self, variables: Mapping[str, str]) -> Self:
        return replace(self, env={**self.env, **variables})

    def attempt(self, argv: process.Argv, cwd: Path | None = None) -> process.Completed:
        with self.log.open("a", 1, "utf-8", "replace") as log:

            def follow(line: str) -> None:
                line = mask(line, self.secrets)
                log.write(redact(f"{line}\n"))
                self._follow(line)

            command = "$ " + shlex.join(mask(str(word), self.secrets) for word in argv)
            log.write(redact(f"{command}\n"))
            self.context.output(command)
            return process.run(argv, env=self.env, cwd=cwd, on_line=follow)

    def run(self, step: str, argv: process.Argv, cwd: Path | None = None) -> str:
        """Run a command that must succeed, and return its output. `step` names it in the error."""
        result = self.attempt(argv, cwd)
        if not result.ok:
            raise step_failure(step, mask(result.output, self.secrets), self.log, self.source)
        return result.output

    def _follow(self, line: str) -> None:
        self.context.output(line)
        if status := _NINJA_STATUS.match(line):
            self.context.progress(int(status[1]), int(status[2]), status[3][:100])
        elif status := _MAKE_STATUS.match(line):
            self.context.progress(int(status[1]), 100, status[2][:100])
        for sign in [sign for sign in self.warnings if re.search(sign, line)]:
            self.context.warn(self.warnings.pop(sign))
