"""Search a log for every known error, put the root causes first, and format the findings."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import BinaryIO

from buildkit.audit.findings import SEVERITIES, Finding
from buildkit.audit.report import escape_unprintable
from buildkit.core.errors import InputError
from buildkit.core.versions import version_key
from buildkit.explain.facts import Facts
from buildkit.explain.log import REACH, Block, Unwrapper, check_log_size, read_blocks
from buildkit.explain.pattern import ErrorPattern, error_patterns

MOST_PER_PATTERN = 10
_QUOTED_SOURCE = re.compile(r"\d{1,5} \| ")
# What follows these is no failure: a preload that the loader ignores, and TensorFlow's search for
# libraries that it can do without.
_HARMLESS = re.compile(
    r"(?:cannot\sbe\spreloaded\s\(|Could\snot\sload\sdynamic\slibrary\s'[^']*';\sdlerror:\s)"
    r"(?:\S+:\s){0,2}\S*\Z"
)
_OTHER_WORDS = "ImportError OSError RuntimeError No such file or directory with link time reference"
"""They stand beside many messages, and help to show where a line was wrapped."""

_Place = tuple[int, int]
"""The number of a block, and an offset in it."""
_Occurrences = dict[tuple[str, ...], tuple[_Place, Facts]]


def explain_text(text: str) -> list[Finding]:
    """Return the known errors in a traceback or log, root causes first."""
    return _explain(io.BytesIO(text.encode(errors="replace")))


def explain_file(log: Path | str | BinaryIO) -> list[Finding]:
    """Return the known errors in a file or stream in UTF-8 or UTF-16, of up to 1 GiB."""
    if not isinstance(log, Path | str):
        return _explain(log)
    try:
        check_log_size(Path(log).stat().st_size)
        with Path(log).open("rb") as stream:
            return _explain(stream)
    except OSError as error:
        raise InputError(
            f"Cannot read {log}: {error.strerror}.",
            "Name a file that holds the error, or - for standard input.",
        ) from error


def _explain(stream: BinaryIO) -> list[Finding]:
    seen: dict[ErrorPattern, _Occurrences] = defaultdict(dict)
    patterns = sorted(error_patterns(), key=lambda each: each.is_fallback)
    unseen_words = {word for each in patterns for word in (*each.alongside, each.unless) if word}
    for number, block in enumerate(read_blocks(stream, _unwrapper().unwrap)):
        unseen_words = {word for word in unseen_words if not block.contains(word)}
        claimed = bytearray(len(block.text))  # 1 for each character that a fallback must leave
        for pattern in patterns:
            for match in _matches(pattern, block):
                start, end = match.span()
                if pattern.is_fallback and claimed.find(1, start, end) >= 0:
                    continue
                if not (pattern.is_fallback or pattern.alongside or pattern.unless):
                    claimed[start:end] = b"\1" * (end - start)
                if block.start <= start < block.end:
                    _record(_facts(match), (number, start), seen[pattern])
    found = [
        (place, pattern, pattern.to_finding(facts))
        for pattern, occurrences in seen.items()
        if not (pattern.alongside and unseen_words.issuperset(pattern.alongside))
        and (not pattern.unless or pattern.unless in unseen_words)
        for place, facts in occurrences.values()
    ]
    return _root_causes_first([item[1:] for item in sorted(found, key=lambda item: item[0])])


@cache
def _unwrapper() -> Unwrapper:
    return Unwrapper(
        [*(pattern.text for pattern in error_patterns()), _HARMLESS.pattern, _OTHER_WORDS]
    )


def _matches(pattern: ErrorPattern, block: Block) -> Iterator[re.Match[str]]:
    """Yield a pattern's matches in a block, searching only around its keywords."""
    text = block.text
    for start, keyword, end in block.passages(pattern.keywords):
        if not pattern.quick_regex.search(text, start, end):
            continue
        for partial in pattern.regex.finditer(text, start, end):
            # The passage's end may have cut it short, or hidden what rules it out.
            if partial.end() <= keyword or not (
                match := pattern.regex.match(text, partial.start())
            ):
                continue
            before = text[max(match.start() - REACH, 0) : match.start()]
            if not _is_harmless(before) and pattern.accepts(_facts(match), before):
                yield match


def _is_harmless(before: str) -> bool:
    """Whether the text before a match shows that it is quoted source, or no failure."""
    if _QUOTED_SOURCE.match(before, before.rfind("\n") + 1):
        return True
    return ("preloaded" in before or "dlerror" in before) and bool(_HARMLESS.search(before))


def _facts(match: re.Match[str]) -> Facts:
    return {name: value.replace("\n", " ") for name, value in match.groupdict("").items()}


def _record(facts: Facts, place: _Place, occurrences: _Occurrences) -> None:
    """Note a match unless it is a repeat.

    Of the versions that one file lacks, only the newest is kept, since it covers the others.
    """
    key = tuple(value for name, value in facts.items() if name != "version")
    if key in occurrences:
        first, known = occurrences[key]
        if facts != known and version_key(facts["version"]) > version_key(known["version"]):
            occurrences[key] = first, facts
    elif len(occurrences) < MOST_PER_PATTERN:
        occurrences[key] = place, facts


def _root_causes_first(found: list[tuple[ErrorPattern, Finding]]) -> list[Finding]:
    """Turn errors that only follow from another into notes, and sort by severity."""
    findings = []
    for pattern, each in found:
        roots = (root for other, root in found if other is not pattern and root.severity == "error")
        if root := next((root for root in roots if root.rule in pattern.follows), None):
            message = f"{each.message}; probably only a consequence of [{root.rule}]"
            each = replace(each, severity="note", message=message, fix="fix that first")
        findings.append(each)
    return sorted(dict.fromkeys(findings), key=lambda each: SEVERITIES.index(each.severity))


def format_findings(findings: Iterable[Finding]) -> str:
    return "\n\n".join("\n".join(finding_lines(each)) for each in findings)


def finding_lines(finding: Finding) -> Iterator[str]:
    """Yield the three lines that show a finding: where, what, and the fix."""
    yield escape_unprintable(f"{finding.severity} [{finding.rule}] {finding.file}".rstrip())
    yield escape_unprintable(f"  {finding.message}")
    yield escape_unprintable(f"  fix: {finding.fix}")
