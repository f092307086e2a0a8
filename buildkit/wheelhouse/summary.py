"""Describe a wheelhouse, or its plan, for people to read."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from buildkit.records.output_folder import WHEELHOUSE_RECORD
from buildkit.wheelhouse.output import pip_arguments
from buildkit.wheelhouse.record import Action, Package, Wheelhouse

_DONE: dict[Action, str] = {"take": "taken", "repair": "repaired", "build": "built"}


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, in the plural if need be."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def table(packages: Sequence[Package]) -> str:
    """Return a table of the packages. Those that cost time or deserve a look come last."""
    rows = [("Package", "Version", "Action", "Why")]
    actions = list(_DONE)
    for each in sorted(packages, key=lambda it: (actions.index(it.action), bool(it.passed_over))):
        reasons = [] if each.action == "take" and each.passed_over else [each.reason]
        if newer := each.passed_over:
            reasons.append(f"passed over {newer.version}: {newer.reason}")
        rows.append((each.name, each.version or "?", each.action, "; ".join(reasons)))
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    return "\n".join("  ".join([*map(str.ljust, row, widths), row[-1]]) for row in rows)


def describe(house: Wheelhouse, shown_as: Path) -> str:
    """Return the table and a summary. A set that is not complete is shown as a plan."""
    counts = ", ".join(
        f"{house.actions[action]} {done if house.complete else f'to {action}'}"
        for action, done in _DONE.items()
        if house.actions[action]
    )
    what = f"{counted(len(house.packages), 'wheel')} for {house.profile} and Python {house.python}"
    heading = f"{shown_as if house.complete else 'Plan'}: {what}{counts and f' ({counts})'}"
    lines = [heading, *_passed_over(house), *(_checks(house, shown_as) if house.complete else ())]
    return f"{table(house.packages)}\n\n" + "\n  ".join(lines)


def _passed_over(house: Wheelhouse) -> Iterator[str]:
    if count := sum(bool(each.passed_over) for each in house.packages):
        could = "--newest" not in house.request
        advice = "; pin one, or pass --newest, to build what has a source" if could else ""
        yield f"newer: {counted(count, 'release')} passed over{advice}"


def _checks(house: Wheelhouse, folder: Path) -> Iterator[str]:
    severities = [each.severity for findings in house.findings.values() for each in findings]
    kinds = [counted(severities.count(it), it) for it in ("error", "warning") if it in severities]
    outcome = "overruled by --take" if "error" in severities else "passed"
    listed = f", with {' and '.join(kinds)} in {WHEELHOUSE_RECORD}" if kinds else ""
    yield f"audit: {outcome}{listed}"
    yield from (f"accepted: {it}: {fault}" for it in house.packages for fault in it.accepted)
    yield f"test: {house.test or 'not run (--no-test)'}"
    yield f"install: pip {shlex.join(pip_arguments(folder))}"
