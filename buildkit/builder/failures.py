"""Finding the cause in the output of a failed build step."""

import re
from pathlib import Path

from buildkit.core.errors import BuildFailedError
from buildkit.explain import explain_text

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EXCERPT_LINES = 8
_LINE_LIMIT = 300
# From the most telling to the least: the tools around a compiler repeat its failure more vaguely.
_ERRORS = [
    re.compile(pattern)
    for pattern in (
        r"No space left on device|Disk quota exceeded",
        r"^\S.*?:\d+(:\d+)?: (fatal )?error:|undefined reference to|ld(\.\w+)?: (error:|cannot )",
        r"^\S+: (fatal |internal compiler )?error[: ]",
        r"^CMake Error",
        r"^(ERROR:|error:|FAILED:|\w*(Error|Exception):)",
    )
]
_CURES = {
    r"No space left on device|Disk quota exceeded": (
        "The disk is full. Free some space ('buildkit cache prune'); the same command resumes."
    ),
    r"Killed signal terminated|unable to execute command: Killed|memory exhausted|out of memory": (
        "The compiler ran out of memory. Run fewer jobs with -j; the build resumes."
    ),
}


def first_error(output: str) -> str:
    """The first real error with the lines that explain it, or else the end of the output."""
    lines = _COLOUR.sub("", output).splitlines()
    excerpt = lines[-_EXCERPT_LINES:]
    for pattern in _ERRORS:
        start = next((index for index, line in enumerate(lines) if pattern.search(line)), None)
        if start is not None:
            excerpt = lines[start : start + 1]
            for line in lines[start + 1 : start + _EXCERPT_LINES]:
                if re.match(r"\[\d+/\d+\] |ninja: |FAILED: ", line):
                    break
                excerpt.append(line)
            break
    return "\n".join(f"    {line[:_LINE_LIMIT]}" for line in excerpt if line.strip())


def known_cures(output: str) -> list[str]:
    """What `buildkit explain` would say, after the faults of the build machine itself."""
    cures = [cure for pattern, cure in _CURES.items() if re.search(pattern, output)]
    return cures or [f"{each.message}\n  fix: {each.fix}" for each in explain_text(output)]


def step_failure(step: str, output: str, log: Path) -> BuildFailedError:
    cure = "\n".join([*known_cures(output), f"The full log is {log}"])
    return BuildFailedError(f"{step} failed:\n{first_error(output)}", cure)
