"""Searching a log for every pattern, and putting root causes first."""

import io
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from buildkit.audit.catalog import SEVERITIES
from buildkit.audit.report import Finding
from buildkit.core.errors import InputError
from buildkit.explain.pattern import ErrorPattern, Facts
from buildkit.explain.patterns import PATTERNS
from buildkit.explain.reading import Line, blocks, lines_with
from buildkit.targets.versions import version_key

MOST_PER_PATTERN = 10
# What follows these on a line is no failure: a compiler's quotation of the source, a preload that
# the loader ignores, and TensorFlow's search for libraries that it can do without.
_HARMLESS = re.compile(r" +\d{1,5} \| |.*(?:cannot be preloaded|Could not load dynamic library ')")

_Place = tuple[int, int]
_Sightings = dict[tuple[str, ...], tuple[_Place, Facts]]


def explain_text(text: str) -> list[Finding]:
    """The known errors in a traceback or log, root causes first. Unknown ones give nothing."""
    return _explain(io.BytesIO(text.encode(errors="replace")))


def explain_file(log: Path | str | BinaryIO) -> list[Finding]:
    """Like `explain_text`, for a file or stream in UTF-8 or UTF-16, however large."""
    if not isinstance(log, Path | str):
        return _explain(log)
    try:
        with Path(log).open("rb") as stream:
            return _explain(stream)
    except OSError as error:
        raise InputError(
            f"Cannot read {log}: {error.strerror}.",
            "Name a file that holds the error, or - for standard input.",
        ) from error


def _explain(stream: BinaryIO) -> list[Finding]:
    seen: dict[ErrorPattern, _Sightings] = defaultdict(dict)
    unseen_words = {word for each in PATTERNS for word in (each.alongside, each.unless) if word}
    by_clue: dict[str, list[ErrorPattern]] = defaultdict(list)
    for pattern in PATTERNS:
        for clue in pattern.clues:
            by_clue[clue].append(pattern)
    for number, block in enumerate(blocks(stream)):
        lowered = block.text.lower()
        unseen_words = {word for word in unseen_words if word.encode() not in lowered}
        for clue, patterns in by_clue.items():
            for position, line in lines_with(clue.encode(), block, lowered):
                for pattern in patterns:
                    _record(pattern, line, (number, position), seen[pattern])
    found = [
        (place, pattern, pattern.to_finding(facts))
        for pattern, sightings in seen.items()
        if pattern.alongside not in unseen_words
        and (not pattern.unless or pattern.unless in unseen_words)
        for place, facts in sightings.values()
    ]
    return _ordered([item[1:] for item in sorted(found, key=lambda item: item[0])])


def _record(pattern: ErrorPattern, line: Line, place: _Place, sightings: _Sightings) -> None:
    """Of the versions that one file lacks, only the newest is kept: it covers the others."""
    if not pattern.gist.search(line.text) or (
        pattern.not_after and pattern.not_after.search(line.preceding)
    ):
        return
    for match in pattern.regex.finditer(line.text):
        if match.start() < line.start or match.end() > line.end:
            continue
        facts = match.groupdict("")
        before = line.text[: match.start()].rpartition("\n")[2]
        if _HARMLESS.match(before) or (pattern.when and not pattern.when(facts)):
            continue
        key = tuple(value for name, value in facts.items() if name != "version")
        if key in sightings:
            first, known = sightings[key]
            if version_key(facts.get("version", "")) > version_key(known.get("version", "")):
                sightings[key] = first, facts
        elif len(sightings) < MOST_PER_PATTERN:
            sightings[key] = place, facts


def _ordered(found: list[tuple[ErrorPattern, Finding]]) -> list[Finding]:
    findings = []
    for pattern, each in found:
        roots = (root for other, root in found if other is not pattern and root.severity == "error")
        if root := next((root for root in roots if root.rule in pattern.follows), None):
            message = f"{each.message}; probably only a consequence of [{root.rule}]"
            each = replace(each, severity="note", message=message, fix="cure that first")
        findings.append(each)
    return sorted(dict.fromkeys(findings), key=lambda each: SEVERITIES.index(each.severity))
