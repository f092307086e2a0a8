"""What the upstream tier found for each recipe and profile, and the manual's table of it."""

import json
import re
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs/status.md"
_TABLE = re.compile(r"(?<=<!-- Written by the upstream tests\. -->\n)(\|.*\n)*")


def record(release, profile, outcome):
    results = json.loads(RESULTS.read_text())
    results.setdefault(profile, {})[release] = outcome
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    PAGE.write_text(with_table(PAGE.read_text("utf-8")), "utf-8")


def with_table(page):
    results = json.loads(RESULTS.read_text())
    releases = sorted({release for row in results.values() for release in row})
    rows = [
        ["Profile", *(each.replace("==", " ") for each in releases)],
        ["---"] * (len(releases) + 1),
    ]
    rows += [
        [f"`{name}`", *(row.get(each, "Not run") for each in releases)]
        for name, row in results.items()
    ]
    page, tables = _TABLE.subn("".join(f"| {' | '.join(row)} |\n" for row in rows), page)
    assert tables == 1
    return page
