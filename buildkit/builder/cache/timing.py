"""Time a build by phase and by CMake target, and report the compiler cache's hits."""

import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from buildkit.builder.cache.ccache import CacheCounts
from buildkit.core.context import Event, Listener
from buildkit.core.files import text_if_readable
from buildkit.records.formats import JsonModel

_TARGET = re.compile(r"CMakeFiles/([^/]+)\.dir/")
_SHOWN = 3


@dataclass(frozen=True)
class Timing(JsonModel):
    """The time that a build took, and what ccache saved it."""

    steps: Mapping[str, float] = field(default_factory=dict)
    """Seconds on the clock, by the phase of each step."""
    targets: Mapping[str, float] = field(default_factory=dict)
    """Seconds of compiling by CMake target, the longest first. Parallel jobs add up."""
    cache: CacheCounts = field(default_factory=CacheCounts)

    def describe(self) -> list[str]:
        """Return the lines for the build's summary."""
        lines = [f"time: {_duration(sum(self.steps.values()))} ({_longest(self.steps)})"]
        if self.targets:
            lines.append(f"slowest targets: {_longest(self.targets)}")
        if total := self.cache.hits + self.cache.misses:
            shared = f", {self.cache.shared_hits} shared" if self.cache.shared_hits else ""
            rate = f"{self.cache.hits} of {total} files ({self.cache.hits / total:.0%}){shared}"
            lines.append(f"compiler cache: {rate}")
        return lines


class Stopwatch:
    """A listener that times the steps which pass through it."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self._steps: dict[str, float] = {}
        self._step, self._since = "starting", time.monotonic()

    def __call__(self, event: Event) -> None:
        if event.kind == "step":
            self.steps()
            self._step = event.phase or "other"
        if self._listener:
            self._listener(event)

    def steps(self) -> dict[str, float]:
        """Return the seconds that each phase has taken so far."""
        before, self._since = self._since, time.monotonic()
        self._steps[self._step] = self._steps.get(self._step, 0) + self._since - before
        return {step: round(seconds, 2) for step, seconds in self._steps.items()}


def ninja_history(build: Path) -> list[str]:
    """Return the lines of Ninja's log, one for each command that it has run in the folder."""
    return text_if_readable(build / ".ninja_log").splitlines()


def target_seconds(build: Path, earlier: list[str]) -> dict[str, float]:
    """Return the seconds of compiling by CMake target, since Ninja's log was `earlier`."""
    milliseconds: Counter[str] = Counter()
    for line in set(ninja_history(build)) - set(earlier):
        match line.split("\t"):
            case [start, end, _, output, _] if target := _TARGET.search(output):
                milliseconds[target[1]] += int(end) - int(start)
    return {target: spent / 1000 for target, spent in milliseconds.most_common()}


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{seconds / 60:.1f} min"


def _longest(seconds: Mapping[str, float]) -> str:
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_SHOWN]
    return ", ".join(f"{name} {_duration(seconds[name])}" for name in names)
