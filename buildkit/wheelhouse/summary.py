"""Describe sets and plans for people to read, starting with what needs their attention."""

import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path

from buildkit.audit import Finding
from buildkit.records.output_folder import WHEELHOUSE_RECORD
from buildkit.wheelhouse.output import counted, pip_arguments
from buildkit.wheelhouse.record import Action, Package, Wheelhouse, Wheelhouses

# In the order of the table, which is that of their cost.
_DONE: dict[Action, str] = {
    "build": "built",
    "backport": "backported",
    "repair": "repaired",
    "take": "taken",
}
_OLD_YEARS = 3
_LIST_WIDTH, _LIST_LINES = 100, 8
# The warnings that ask something of the target. The others are only counted.
_RULES_SHOWN = ("missing-library", "target-library", "libpython", "driver-too-old", "ptx-only")


def describe_one(house: Wheelhouse, shown_as: Path) -> str:
    """Return what --why asks, or else the set and what has changed in it."""
    if house.why:
        return "\n".join(house.why)
    return "\n\n".join(
        filter(None, [describe(house, shown_as), "\n".join(map(str, house.changes))])
    )


def describe_several(houses: Wheelhouses, output: Path) -> str:
    """Return each target's set, then how they differ, what has changed, and which have failed."""
    if answers := {name: each.why for name, each in houses.targets.items() if each.why}:
        alike = {
            why: [name for name in answers if answers[name] == why] for why in answers.values()
        }
        return "\n\n".join("\n  ".join([f"On {', '.join(alike[why])}:", *why]) for why in alike)
    blocks = [
        f"For {name}:\n{textwrap.indent(describe(house, output / name), '  ')}"
        for name, house in houses.targets.items()
    ]
    if differences := houses.differences:
        rows = [["Package", *houses.targets]]
        rows += ([name, *(it or "-" for it in row.values())] for name, row in differences.items())
        blocks.append("\n  ".join(["The targets differ in:", *_in_columns(rows)]))
    elif len(houses.targets) > 1:
        blocks.append("The targets have the same releases.")
    changes = []
    for change in sorted({it for house in houses.targets.values() for it in house.changes}):
        where = [name for name, house in houses.targets.items() if change in house.changes]
        is_everywhere = len(where) == len(houses.targets)
        changes.append(str(change) if is_everywhere else f"{change} (on {', '.join(where)})")
    failed = (
        f"FAILED: {name}: {error.cause.splitlines()[0].rstrip(':')}"
        for name, error in houses.failures.items()
    )
    return "\n\n".join(filter(None, [*blocks, "\n".join(changes), "\n".join(failed)]))


def describe(house: Wheelhouse, shown_as: Path) -> str:
    """Return the table and a summary. A set that is not complete is shown as a plan."""
    counts = ", ".join(
        f"{house.actions[action]} {_DONE[action] if house.complete else f'to {action}'}"
        for action in reversed(_DONE)
        if house.actions[action]
    )
    what = f"{counted(len(house.packages), 'wheel')} for {house.profile} and Python {house.python}"
    heading = f"{shown_as if house.complete else 'Plan'}: {what}{counts and f' ({counts})'}"
    lines = [heading]
    if count := sum(bool(each.passed_over) for each in house.packages):
        lines.append(f"newer: {counted(count, 'release')} passed over; --why NAME explains one")
    lines += _checks(house, shown_as) if house.complete else _costs(house.packages)
    return f"{table(house.packages, house.findings)}\n\n" + "\n  ".join(lines)


def table(
    packages: Sequence[Package], findings: Mapping[str, Sequence[Finding]] | None = None
) -> str:
    """Return a row for each package that needs attention, and then a count of the others.

    `findings` are the audit's, by the package's name.
    """
    rows, ordinary = [("Package", "Version", "Action", "Why")], []
    for each in sorted(packages, key=lambda it: (list(_DONE).index(it.action), not it.passed_over)):
        if remarks := list(_remarks(each, (findings or {}).get(each.name, ()))):
            remarks += [] if each.audited else ["not audited"]
            rows.append((each.name, each.version or "?", each.action, "; ".join(remarks)))
        else:
            ordinary.append(each)
    lines = _in_columns(rows) if rows[1:] else []
    for audited, mark in ((True, ""), (False, ", not audited")):
        if group := [each for each in ordinary if each.audited == audited]:
            verb = "is" if len(group) == 1 else "are"
            start = f"{len(group)}{' more' if lines else ''} {verb} taken as published{mark}:"
            lines += _wrapped(start, group)
    return "\n".join(lines)


def _in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _remarks(package: Package, findings: Sequence[Finding]) -> Iterator[str]:
    """Yield what the user should know of a package. An ordinary one has nothing."""
    if package.action != "take":
        yield package.reason
    if added := [each.name for each in package.inputs if each.kind == "library"]:
        yield f"built with {', '.join(added)}"
    if newer := package.passed_over:
        yield f"passed over {newer.version}: {newer.reason}"
    if (years := _age_in_years(package)) >= _OLD_YEARS:
        yield f"it is {years} years old, from {package.released}"
    if serious := [it for it in findings if it.severity == "error" or it.rule in _RULES_SHOWN]:
        first, more = serious[0], f" (and {len(serious) - 1} more)" if serious[1:] else ""
        yield f"{first.severity}: {Path(first.file).name} {first.message}{more}"


def _age_in_years(package: Package) -> int:
    """Return the whole years since its release, or 0 if the date is not known."""
    with suppress(ValueError):
        return int((datetime.now(UTC).date() - date.fromisoformat(package.released)).days / 365.25)
    return 0


def _wrapped(start: str, packages: Sequence[Package]) -> list[str]:
    """Return a few lines that name the packages, with no break between a name and its version."""
    names = ", ".join(str(each).replace(" ", "\N{NO-BREAK SPACE}") for each in packages)
    lines = textwrap.wrap(
        f"{start} {names}",
        _LIST_WIDTH,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
        max_lines=_LIST_LINES,
        placeholder=" ... (--format json lists all)",
    )
    return [each.replace("\N{NO-BREAK SPACE}", " ") for each in lines]


def _costs(packages: Sequence[Package]) -> Iterator[str]:
    """Yield what a run of this plan would download and compile, and what it has yet to audit."""
    missing = [each for each in packages if not each.downloaded]
    size, files = sum(each.size for each in missing), counted(len(missing), "file")
    if size:
        is_exact = all(each.size for each in missing)
        yield f"download: {'' if is_exact else 'over '}{_amount(size)} in {files}"
    else:
        yield f"download: {files}, of unknown size" if missing else "download: nothing"
    builds = [str(each) for each in packages if each.action == "build" and not each.wheel]
    tools = " (the download does not count build tools)"
    yield f"compile: {', '.join(builds) + tools if builds else 'nothing'}"
    if count := sum(not each.audited for each in packages):
        yield (
            f"not audited: {counted(count, 'wheel')}; once they are downloaded, the audit may lead "
            "to a repair or another release"
        )


def _amount(size: int) -> str:
    """Return a number of bytes as "2.9 GB", "61 MB" or "12 kB"."""
    if size >= 10**9:
        return f"{size / 10**9:.1f} GB"
    return f"{size / 10**6:.0f} MB" if size >= 10**6 else f"{max(1, size / 1000):.0f} kB"


def _checks(house: Wheelhouse, folder: Path) -> Iterator[str]:
    severities = [each.severity for findings in house.findings.values() for each in findings]
    kinds = [counted(severities.count(it), it) for it in ("error", "warning") if it in severities]
    outcome = "overruled by --take" if "error" in severities else "passed"
    listed = f", with {' and '.join(kinds)} in {WHEELHOUSE_RECORD}" if kinds else ""
    yield f"audit: {outcome}{listed}"
    yield from (f"accepted: {it}: {fault}" for it in house.packages for fault in it.accepted)
    yield f"test: {house.test or 'not run (--no-test)'}"
    yield f"install: pip {shlex.join(pip_arguments(folder))}"
