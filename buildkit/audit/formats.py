"""Format an audit's report as text for people, or as SARIF 2.1.0 for code scanners."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any
from urllib.parse import quote

from buildkit.audit.findings import Finding, Rule, audit_rules, listing
from buildkit.audit.report import ArtifactReport, Report
from buildkit.binary.artifact import Binary
from buildkit.binary.loader import Link, Load

_DEEPEST_INDENT = 20
_TARGETS_NAMED = 3
_MOST_IN_FULL = 3

# In a SARIF message, brackets make a link and braces a placeholder.
_LITERAL = str.maketrans({"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})


def format_text(report: Report, *, strict: bool = False, tree: bool = False) -> str:
    """Return the report as text, failures first. Of many inputs, clean ones are only counted."""
    everything = sorted(report.artifacts, key=lambda a: (a.ok, not a.warnings, not a.findings))
    is_brief = len(everything) > _MOST_IN_FULL and not tree
    shown = [each for each in everything if each.findings or not is_brief]
    blocks = [
        "\n".join(map(escape_unprintable, _lines(each, strict, tree, is_brief))) for each in shown
    ]
    if (total := len(everything)) > 1:
        failed = sum(not each.passes(strict=strict) for each in everything)
        blocks.insert(0, f"{failed} of {total} failed" if failed else f"All {total} passed")
    if clean := total - len(shown):
        blocks.append(f"{clean} {'more ' if shown else ''}passed with no finding")
    return "\n\n".join(blocks)


def escape_unprintable(line: str) -> str:
    """Escape characters that could start a line, control a terminal or reorder the text."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def _lines(artifact: ArtifactReport, strict: bool, tree: bool, is_brief: bool) -> Iterator[str]:
    """Yield the lines for one input: the verdict, each finding with its fix, and a summary."""
    verdict = "PASS" if artifact.passes(strict=strict) else "FAIL"
    targets = artifact.targets
    named = ", ".join(targets) if len(targets) <= _TARGETS_NAMED else f"{len(targets)} platforms"
    against = f" against {named}" if targets else ""
    counts = [
        _count(len(artifact.errors), "error", "errors"),
        _count(len(artifact.warnings), "warning", "warnings"),
        _count(len(artifact.binaries), "binary", "binaries"),
    ]
    yield f"{verdict} {artifact.path}{against}: {', '.join(counts)}"
    for finding, files in _grouped(artifact.findings):
        yield ""
        yield f"  {finding.severity} [{finding.rule}] {listing(files, 3)}"
        yield f"    {finding.message}"
        yield f"    fix: {finding.fix}"
    if is_brief:
        return
    yield ""
    yield f"  Lowest compatible tag: {artifact.tag or 'none'}"
    if artifact.runs_on:
        yield f"  Runs on: {', '.join(artifact.runs_on)}"
    if x86 := [binary.elf for binary in artifact.binaries if binary.elf.machine == "x86_64"]:
        level = max(elf.isa_level or 0 for elf in x86)
        yield f"  CPU level: {f'x86-64-v{level} or higher' if level else 'unknown (not recorded)'}"
    if majors := {str(b.elf.numpy.major) for b in artifact.binaries if b.elf.numpy}:
        needs = f" (needs numpy{artifact.numpy})" if artifact.numpy else ""
        yield f"  Built for NumPy: {listing(majors)}{needs}"
    yield from _gpu_lines(artifact)
    if tree:
        yield ""
        shown: set[Binary] = set()
        for load in artifact.loads:
            yield from _tree(load, artifact.unmet, shown)


def _gpu_lines(artifact: ArtifactReport) -> Iterator[str]:
    files: dict[str, list[str]] = defaultdict(list)
    for binary in artifact.binaries:
        if cuda := binary.elf.cuda:
            files[str(cuda) or "unreadable"].append(binary.path)
    for code, paths in files.items():
        yield f"  GPU code in {listing(paths, 3)}: {code}"
    if files or artifact.driver:
        yield f"  Lowest NVIDIA driver: {artifact.driver or 'unknown (not recorded)'}"


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def _grouped(findings: Sequence[Finding]) -> Iterator[tuple[Finding, list[str]]]:
    """Yield each distinct finding once, with all the files that it applies to."""
    groups: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for each in findings:
        groups[each.severity, each.rule, each.message, each.fix].append(each)
    return ((group[0], [each.file for each in group]) for group in groups.values())


def _tree(load: Load, unmet: Set[tuple[Binary, str]], shown: set[Binary]) -> Iterator[str]:
    """Yield an entry point's dependency tree. A library in `shown` is not expanded again."""
    needs: dict[Binary, list[Link]] = defaultdict(list)
    for link in load.links:
        needs[link.requester].append(link)
    yield f"  {load.root.path}"
    shown.add(load.root)
    pending = [(link, 2) for link in reversed(needs[load.root])]
    while pending:
        link, depth = pending.pop()
        line = f"{'  ' * min(depth, _DEEPEST_INDENT)}{link.name} => "
        if link.provider is None:
            is_unmet = (link.requester, link.name) in unmet
            yield line + ("not found" if is_unmet else "(left to the target)")
        elif link.provider in shown:
            yield f"{line}{link.provider.path} (see above)"
        else:
            yield f"{line}{link.provider.path}"
            shown.add(link.provider)
            pending += [(need, depth + 1) for need in reversed(needs[link.provider])]


def format_sarif(report: Report) -> dict[str, Any]:
    """Return the report as a SARIF log."""
    from importlib.metadata import version  # slow, and the other formats do without it

    driver = {
        "name": "buildkit",
        "version": version("buildkit-ml"),
        "rules": [_sarif_rule(rule) for rule in audit_rules().values()],
    }
    results = [
        _sarif_result(each.path, found) for each in report.artifacts for found in each.findings
    ]
    return {"version": "2.1.0", "runs": [{"tool": {"driver": driver}, "results": results}]}


def _sarif_rule(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.name,
        "shortDescription": {"text": rule.cause},
        "help": {"text": rule.cure},
        "defaultConfiguration": {"level": rule.severity},
    }


def _sarif_result(artifact: Path, finding: Finding) -> dict[str, Any]:
    uri = artifact.as_uri() if artifact.is_absolute() else quote(os.fsencode(artifact))
    text = escape_unprintable(f"{finding.file} {finding.message}. Fix: {finding.fix}")
    location = {
        "physicalLocation": {"artifactLocation": {"uri": uri}},
        "logicalLocations": [
            {"fullyQualifiedName": escape_unprintable(finding.file), "kind": "module"}
        ],
    }
    return {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": {"text": text.translate(_LITERAL)},
        "locations": [location],
    }
