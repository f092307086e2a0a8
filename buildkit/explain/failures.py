"""Turn the output of a failed build step into an error that quotes the lines that matter."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path

from buildkit.binary.symbols import demangle
from buildkit.core.errors import BuildFailedError
from buildkit.explain.match import explain_text

_EXCERPT_LINES = 8
_MOST_FIXES = 4
_LINE_LIMIT = 500
_LINKER = r"(?:ld(?:\.\w+)?|mold): "
_LINK_FAILED = r"ld returned \d+ exit status|linker command failed"
# From the most telling to the least: the tools around a compiler repeat its failure more vaguely.
_ERRORS = (
    r"No space left on device|Disk quota exceeded",
    r"^\S.*?:\d+(:\d+)?: (fatal )?[eE]rror:",
    r"^\S*meson[\w.]*:\d+:\d+: ERROR:|^\S+\.p(yx|xd|xi):\d+:\d+: |^error\[E\d+\]: "
    r"|^error: .*\n +--> |^\S+:\d+:[\d-]+:\n(.*\n){1,4}?(Fatal )?Error: ",
    r"undefined reference to|multiple definition of|relocation truncated"
    rf"|^(\S*[/-])?{_LINKER}(?!.*(warning:|NOTE:|in function|skipping incompatible))",
    rf"^(?=.*\n.*({_LINK_FAILED})).*\b{_LINKER}",  # a warning that was made fatal
    r"^\S+: (fatal |internal compiler )?error[: ]|^nvcc fatal",
    r"^CMake Error",
    r"^ +--- stderr$",  # of a crate's build script
    r"maturin failed$",
    r"^(\[ERROR\] \S|ERROR:|error:|FAILED:|[\w.]*(Error|Exception):)",
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOISE = re.compile(
    rf"(?m)^(In file included| {{16}}) from .*\n"
    rf"|^( +(= note: )?)?(/[^:\n]*[/-]|rust-l)(?={_LINKER})"
)
_OTHER_TOOL = re.compile(
    rf"\[\d+/\d+\] |ninja: |FAILED: |g?make\S*: |.*({_LINK_FAILED})|Traceback |A full log can be"
    r"|Error compiling Cython|For more information about|error: ([Cc]ommand|could not compile) "
    r"| *stack backtrace:|\[ERROR\] *$"
)
_NEXT_ERROR = re.compile(r"\S.*?:\d+: (error|warning): |error\[E\d+\]: ")
# How a template came to be used. GCC tells it between a heading and the error, and Clang after it.
_GCC_HEADING = re.compile(r"\S.*?: (In|At) ")
_GCC_USE = re.compile(r"\S.*?:\d+:   (recursively )?required (from|by)")
_CLANG_USE = re.compile(r"\S.*?:\d+: note: (.* (requested|required) here|(in|while) instantiat)")
_QUOTED_SOURCE = re.compile(r" +\d+ \| ")
# As in a.c:3 and a.c:(.text). CMake's "a.cmake:3 (message)" starts from a folder of its own.
_PLACE = re.compile(r"(?<![^\s(])[^\s:()]+(?<!\.o)(?=:\(|:\d++(?! \())")


@dataclass(frozen=True)
class SourceMap:
    """Translates paths in the workspace's copy of the source into the user's own paths.

    Relative paths in a compiler's output start from `build`.
    """

    copy: Path
    original: Path
    build: Path

    def with_real_paths(self, line: str) -> str:
        line = _PLACE.sub(lambda match: self._locate(match[0]), line)
        relative = os.path.relpath(self.copy, self.build)
        spellings = (f"{self.build}/{relative}/", f"{self.copy}/", f"{relative}/")
        copy = rf"(?<![\w./])(?:{'|'.join(map(re.escape, spellings))})"
        return re.sub(copy, lambda _: f"{self.original}/", line)

    def is_own(self, line: str) -> bool:
        """Whether a line starts with the path of one of the user's files."""
        return self.with_real_paths(line).startswith(f"{self.original}/")

    def _locate(self, name: str) -> str:
        """Return the full path of a file that a tool names, if just one file fits.

        Debug information calls the tree `.`, and without it a linker knows only a base name.
        """
        paths = (os.path.normpath(folder / name) for folder in (self.build, self.copy))
        found = list(filter(os.path.isfile, paths))[:1]
        if not found and re.fullmatch(r"[\w.+-]{1,99}\.\w{1,4}", name):
            found = [str(each) for folder in (self.copy, self.build) for each in folder.rglob(name)]
        return found[0] if len(found) == 1 else name


def step_failure(
    step: str, output: str, log: Path, source: SourceMap | None = None
) -> BuildFailedError:
    """Return the error for a failed step: its first real error, known fixes and its log."""
    fix = "\n".join([*known_fixes(output), f"The full log is {log}"])
    return BuildFailedError(f"{step} failed:\n{first_error(output, source)}", fix)


def known_fixes(output: str) -> list[str]:
    """Return the first few findings of `buildkit explain` for a program's output, as text."""
    findings = explain_text(output)[:_MOST_FIXES]
    return [
        f"{each.file}: {each.message}\n  fix: {each.fix}".removeprefix(": ") for each in findings
    ]


def first_error(output: str, source: SourceMap | None = None) -> str:
    """Return the first real error with the lines that explain it, or else the last lines."""
    text = _NOISE.sub("", _COLOUR.sub("", output))
    if error := next(filter(None, (re.search(each, text, re.MULTILINE) for each in _ERRORS)), None):
        excerpt = _around(text.split("\n"), text.count("\n", 0, error.start()), source)
    else:
        excerpt = text.splitlines()[-_EXCERPT_LINES:]
    real = filter(str.strip, map(source.with_real_paths, excerpt) if source else excerpt)
    return "\n".join("    " + demangle(line, "{plain}")[:_LINE_LIMIT] for line in real)


def _around(lines: list[str], start: int, source: SourceMap | None) -> list[str]:
    """Return the error at line `start`, its context, and the uses of a template behind it."""
    earlier = _until(reversed(lines[:start]), _OTHER_TOOL, _GCC_HEADING)[::-1]
    later = _until(lines[start + 1 :], _OTHER_TOOL, _NEXT_ERROR, _GCC_HEADING)
    uses = [pair for pair in pairwise([*earlier, ""]) if _GCC_USE.match(pair[0])]
    uses += [pair for pair in pairwise([*later, ""]) if _CLANG_USE.match(pair[0])]
    excerpt = [line for line in earlier[-1:] if ": in function " in line]
    excerpt += [lines[start], *_until(later[: 2 if uses else _EXCERPT_LINES - 1], _CLANG_USE)]
    # The innermost use in the user's own code, and the one that began it all.
    own = [use for use in uses if source and source.is_own(use[0])]
    for use, following in dict.fromkeys(own[:1] + uses[-1:]):
        excerpt += [use, following] if _QUOTED_SOURCE.match(following) else [use]
    return excerpt


def _until(lines: Iterable[str], *ends: re.Pattern[str]) -> list[str]:
    """Return the lines before the first that matches one of `ends`."""
    return list(takewhile(lambda line: not any(end.match(line) for end in ends), lines))
