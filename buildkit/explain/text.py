"""Findings as text for people."""

from collections.abc import Iterable, Iterator

from buildkit.audit.formats.text import as_text
from buildkit.audit.report import Finding


def format_findings(findings: Iterable[Finding]) -> str:
    return "\n\n".join("\n".join(finding_lines(each)) for each in findings)


def finding_lines(finding: Finding) -> Iterator[str]:
    yield as_text(f"{finding.severity} [{finding.rule}] {finding.file}".rstrip())
    yield as_text(f"  {finding.message}")
    yield as_text(f"  fix: {finding.fix}")
