"""The result of `buildkit bundle`, with its JSON and its printed summary."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildkit.audit import Report
from buildkit.audit.findings import Finding
from buildkit.core.ledger import Input
from buildkit.enclave.cautions import absent_on
from buildkit.enclave.libos import Resources
from buildkit.enclave.measure import Peak
from buildkit.enclave.simulate import RunOptions
from buildkit.records.formats import JsonModel

# Each says that a file may not load, or may take a path that fails. Only a run can tell.
_ANSWERED_BY_A_RUN = (
    "absolute-rpath",
    "missing-path",
    "missing-syscall",
    "static-tls",
    "text-relocations",
)


@dataclass(frozen=True)
class Bundle(JsonModel):
    """An enclave's image that has passed its audit and its test."""

    JSON_FIELDS = (
        *("folder", "libos", "name", "command", "debug", "run_options.host_variables"),
        *("resolved_as_wheelhouse", "peak", "headroom", "resources", "findings"),
        *("cautions", "test", "inputs"),
    )

    folder: Path
    command: tuple[str, ...]
    """What starts inside the enclave."""
    peak: Peak
    headroom: float
    resources: Resources
    audit: Report
    test_output: str
    test_summary: str
    inputs: tuple[Input, ...]
    name: str
    cautions: tuple[str, ...]
    python: str
    debug: bool
    resolved_as_wheelhouse: bool
    """Whether its wheels are a whole set, chosen as `wheelhouse` chooses."""
    run_options: RunOptions
    sandbox_proved: bool = False
    cpu_proved: bool = False

    @property
    def libos(self) -> str:
        return self.run_options.libos.title.lower()

    @property
    def findings(self) -> list[Finding]:
        return [each for artifact in self.audit.artifacts for each in artifact.findings]

    @property
    def test(self) -> dict[str, Any]:
        return {
            "output": self.test_output,
            "summary": self.test_summary,
            "command": self.run_options.test_command,
            "sandbox_proved": self.sandbox_proved,
            "cpu_proved": self.cpu_proved,
        }

    def describe(self, *, verbose: bool = False) -> str:
        """Return the summary that the command prints."""
        libos, peak, limits = self.run_options.libos, self.peak, self.resources
        warnings = [each for artifact in self.audit.artifacts for each in artifact.warnings]
        kinds = Counter(filter(None, map(_why_only_counted, warnings)))
        counted = " and ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
        hidden = f"; -v lists the warnings, {counted}" if kinds and not verbose else ""
        shown = (each for each in warnings if verbose or not _why_only_counted(each))
        by_hand = libos.by_hand(self.name, self.command)
        lines = [
            f"audit: passed{hidden}",
            *(f"  warning: {each.file}: {each.message} [{each.rule}]" for each in shown),
            f"test: {self.test_summary}",
            f"debug: {'on, so the host can read its memory' if self.debug else ''}",
            f"peak: {peak.mapped_mb} MB mapped, {peak.threads} threads",
            f"memory: {peak.describe_parts(in_full=verbose)}",
            f"limits: {limits.memory_mb} MB, {limits.threads} threads, headroom {self.headroom:g}",
            f"not in {libos.title}: {', '.join(absent_on(self.run_options.profile.limits))}",
            f"start: cd {shlex.quote(str(self.folder))} && {by_hand}",
        ]
        return "\n  ".join([str(self.folder), *(it for it in lines if not it.endswith(": "))])


def _why_only_counted(warning: Finding) -> str:
    """Return why the summary counts a warning without listing it, or "" if it lists it."""
    if warning.file.startswith("python/") and "/site-packages/" not in warning.file:
        return "about Python itself"
    return "that the test has answered" if warning.rule in _ANSWERED_BY_A_RUN else ""
