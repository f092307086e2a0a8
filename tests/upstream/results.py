"""What the upstream tier found for each recipe, project and profile, and the manual's tables."""

import json
import re
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
PROJECTS = Path(__file__).with_name("projects")
TARGETS = ("manylinux_2_17", "musllinux_1_2", "manylinux_2_28-aarch64")
PAGE = Path(__file__).parents[2] / "docs/status.md"
_TABLE = re.compile(r"(?<=<!-- Written by the upstream tests\. -->\n)(\|.*\n)*")
_PROJECTS_TABLE = re.compile(r"(?<=<!-- Written by the upstream test of projects\. -->\n)(\|.*\n)*")


def record(release, profile, outcome):
    results = json.loads(RESULTS.read_text())
    results.setdefault(profile, {})[release] = outcome
    _store(RESULTS, results)


def record_project(name, profile, outcome):
    _store(PROJECTS / f"{name}.json", _outcomes_of(name) | {profile: outcome})


def with_table(page):
    results = json.loads(RESULTS.read_text())
    releases = sorted({release for row in results.values() for release in row})
    header = ["Profile", *(each.replace("==", " ") for each in releases)]
    rows = {f"`{name}`": row for name, row in results.items()}
    page, tables = _TABLE.subn(_markdown(header, releases, rows), page)
    assert tables == 1
    names = sorted(each.stem for each in PROJECTS.glob("*.py"))
    header = ["Project", *(f"`{each}`" for each in TARGETS)]
    rows = {name: _outcomes_of(name) for name in names}
    return _PROJECTS_TABLE.sub(_markdown(header, TARGETS, rows), page)


def _outcomes_of(name):
    path = PROJECTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _store(path, results):
    path.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    PAGE.write_text(with_table(PAGE.read_text("utf-8")), "utf-8")


def _markdown(header, columns, rows):
    lines = [header, ["---"] * len(header)]
    lines += [[name, *(row.get(it, "Not run") for it in columns)] for name, row in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
