"""The result of an audit, and its forms: JSON, text for people, and SARIF for code scanners."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from buildkit.audit.findings import Finding, Rule, audit_rules, listing
from buildkit.audit.target import lowest_driver
from buildkit.binary.artifact import Binary
from buildkit.binary.loader import Link, Load
from buildkit.core.errors import CheckFailedError
from buildkit.core.versions import newest_version

SCHEMA = 1

_DEEPEST_INDENT = 20
_TARGETS_NAMED = 3
_MOST_IN_FULL = 3

# In a SARIF message, brackets make a link and braces a placeholder.
_LITERAL = str.maketrans({"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})


@dataclass(frozen=True)
class ArtifactReport:
    """The result for one wheel, jar, folder or ELF file."""

    path: Path
    targets: tuple[str, ...]
    """The tags or the profile that it was audited against."""
    tag: str | None
    """The most widely usable platform tag that it satisfies. None for a mix of platforms."""
    runs_on: tuple[str, ...]
    """The well-known distributions that can load it."""
    binaries: tuple[Binary, ...]
    findings: tuple[Finding, ...]
    loads: tuple[Load, ...]
    unmet: frozenset[tuple[Binary, str]] = frozenset()
    """Each binary's needed libraries that nothing provides."""
    numpy: str | None = None
    """The NumPy releases that its binaries can work with, as a version specifier such as "<2".

    Empty if they show no limit, and None if none of them uses NumPy's ABI.
    """

    @property
    def errors(self) -> list[Finding]:
        return [each for each in self.findings if each.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [each for each in self.findings if each.severity == "warning"]

    @property
    def ok(self) -> bool:
        return not self.errors

    @property
    def driver(self) -> str | None:
        """The oldest NVIDIA driver on which all binaries can use a GPU, if they show it."""
        return lowest_driver(binary.elf for binary in self.binaries)

    def passes(self, *, strict: bool) -> bool:
        """Whether it has no errors, and with `strict` no warnings either."""
        return self.ok and not (strict and self.warnings)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "ok": self.ok,
            "targets": list(self.targets),
            "tag": self.tag,
            "runs_on": list(self.runs_on),
            "driver": self.driver,
            "numpy": self.numpy,
            "binaries": [_binary_json(binary) for binary in self.binaries],
            "findings": [each.to_json() for each in self.findings],
        }


@dataclass(frozen=True)
class Report:
    """The result of an audit, with an entry for each input."""

    artifacts: tuple[ArtifactReport, ...]

    @property
    def ok(self) -> bool:
        """Whether there are no errors. There may be warnings."""
        return all(artifact.ok for artifact in self.artifacts)

    def raise_errors(self, cause: str, fix: str) -> None:
        """If there are errors, fail with `cause` and then each of them."""
        if errors := [str(error) for artifact in self.artifacts for error in artifact.errors]:
            raise CheckFailedError("\n".join([cause, *errors]), fix)

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "artifacts": [each.to_json() for each in self.artifacts]}


def _binary_json(binary: Binary) -> dict[str, Any]:
    elf = binary.elf
    return {
        "path": binary.path,
        "kind": elf.kind,
        "machine": elf.machine,
        "cpu_level": f"x86-64-v{elf.isa_level}" if elf.isa_level else None,
        "libc": elf.libc,
        "interpreter": elf.interpreter,
        "soname": elf.soname,
        "needed": list(elf.needed),
        "rpath": list(elf.rpath),
        "runpath": list(elf.runpath),
        "glibc": newest_version("GLIBC", (need.version for need in elf.version_needs)),
        "numpy": elf.numpy and asdict(elf.numpy),
        "cuda": elf.cuda
        and {
            "sass": list(elf.cuda.sass),
            "ptx": list(elf.cuda.ptx),
            "toolkit": elf.cuda.toolkit,
            "driver": lowest_driver([elf]),
        },
    }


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
        "help": {"text": rule.fix},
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
