"""Search a log for every known error, put the root causes first, and format the findings.

The errors are in patterns/*.toml, whose format patterns/common.toml describes.
"""

import io
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, BinaryIO

from buildkit.audit.findings import SEVERITIES, Finding, Severity, finding, read_toml
from buildkit.audit.report import escape_unprintable
from buildkit.binary.symbols import demangle
from buildkit.core.errors import InputError
from buildkit.core.versions import version_key
from buildkit.explain import facts as fact_functions
from buildkit.explain.facts import Facts
from buildkit.explain.log import REACH, Block, Unwrapper, check_log_size, read_blocks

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

_FRAGMENT = re.compile(r"%\{(\w+)\}")
_LAYOUT = re.compile(r"^ +(?=.*\n)|\n *")
_OPTIONAL_PREFIX = re.compile(r"^%\{IN_(?:FILE|LIBRARY)\}")
_FLAGS = re.IGNORECASE | re.ASCII | re.DOTALL
_ESCAPE_OR_SET = re.compile(r"\\.|\[(?:\\.|[^]\\])+\]")
_SPACE_OUTSIDE_SETS = re.compile(f"{_ESCAPE_OR_SET.pattern}| ")
_PLAIN_WORDS = re.compile(r"[\w :/,'-]+(?![?*])")
_GROUP_START = re.compile(r"\((?:\?(?:-i)?:|\?p<\w+>|(?!\?))")
_SHORTEST_GOOD_KEYWORD = 10
"""A shorter keyword is in too many lines, so it is worth looking for several longer ones."""


@dataclass(frozen=True, eq=False)
class ErrorPattern:
    """One regex of a [[pattern]], with its fragments filled in and the pattern's other keys."""

    text: str
    text_after_file: str
    """The regex without any optional "FILE: " at its start."""
    cause: str
    message: str
    fix: str = ""
    severity: Severity = "error"
    alongside: Sequence[str] = ()
    unless: str = ""
    is_fallback: bool = False
    not_after: str = ""
    follows: Sequence[str] = ()
    built_for: str = ""
    when: str = ""
    derive: str = ""
    captured: Sequence[Mapping[str, Any]] = ()
    written: Sequence[Mapping[str, Any]] = ()

    @cached_property
    def keywords(self) -> set[str]:
        """Plain phrases, one of which is in every match. They are quick to search for."""
        return _keywords(_ESCAPE_OR_SET.sub(".", self.text.lower()))

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return _compiled(self.text)

    @cached_property
    def quick_regex(self) -> re.Pattern[str]:
        """A regex that matches wherever `regex` does, and fails several times sooner."""
        return _compiled(self.text_after_file)

    def accepts(self, facts: Facts, before: str) -> bool:
        """Whether a match meets `when` and `not_after`, given the text that comes before it."""
        if self.not_after and re.search(self.not_after, before, re.DOTALL):
            return False
        return not self.when or bool(getattr(fact_functions, self.when)(facts))

    def to_finding(self, facts: Facts) -> Finding:
        """Fill the facts into the message, and into the fix with quotes for the shell."""
        derived = getattr(fact_functions, self.derive)(facts) if self.derive else {}
        quoted = {name: shlex.quote(value) for name, value in facts.items()}
        fix = self.fix.format_map(quoted | derived)
        message = demangle(self.message.format_map(facts | derived))
        file = facts.get("file", "")
        return finding(self.cause, file, message, fix, self.severity, built_for=self.built_for)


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


def missing_dependencies(log: str) -> list[str]:
    """Return each header, library or package that an error in a build's log says is missing.

    They are in the order of the log.
    """
    patterns = [each for each in error_patterns() if each.derive == "missing_dependency_hint"]
    names = []
    for block in read_blocks(io.BytesIO(log.encode(errors="replace")), unwrap=str):
        matches = (match for pattern in patterns for match in _matches(pattern, block))
        names += [_facts(each).get("name") for each in sorted(matches, key=re.Match.start)]
    return [name for name in names if name]


def _explain(stream: BinaryIO) -> list[Finding]:
    seen: dict[ErrorPattern, _Occurrences] = defaultdict(dict)
    patterns = sorted(error_patterns(), key=lambda each: each.is_fallback)
    unseen_words = {word for each in patterns for word in (*each.alongside, each.unless) if word}
    unwrapper = Unwrapper([*(each.text for each in patterns), _HARMLESS.pattern, _OTHER_WORDS])
    for number, block in enumerate(read_blocks(stream, unwrapper.unwrap)):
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


@cache
def error_patterns() -> list[ErrorPattern]:
    """Return every pattern. The files are read on first use, since most builds never fail."""
    common = read_toml("buildkit.explain", "patterns/common.toml")
    patterns: list[ErrorPattern] = []
    for name in common["files"]:
        document = read_toml("buildkit.explain", f"patterns/{name}.toml")
        fragments = common["fragments"] | document.get("fragments", {})
        for entry in document["pattern"]:
            patterns += _patterns_of(dict(entry), fragments, common["groups"])
    return patterns


def _patterns_of(
    entry: dict[str, Any], fragments: Mapping[str, str], groups: Mapping[str, list[str]]
) -> Iterator[ErrorPattern]:
    """Yield a pattern for each regex of one [[pattern]] table."""

    def expand(text: str) -> str:
        return _FRAGMENT.sub(lambda name: expand(fragments[name[1]]), _LAYOUT.sub("", text))

    regexes = entry.pop("regex")
    entry |= {key: expand(entry[key]) for key in ("message", "fix") if key in entry}
    follows = [cause for name in entry.pop("follows", ()) for cause in groups.get(name, [name])]
    for regex in [regexes] if isinstance(regexes, str) else regexes:
        after_file = _OPTIONAL_PREFIX.sub("", _LAYOUT.sub("", regex))
        yield ErrorPattern(expand(regex), expand(after_file), follows=follows, **entry)


def _compiled(text: str) -> re.Pattern[str]:
    """Compile a regex so that a space in it matches a line break too."""
    wrappable = _SPACE_OUTSIDE_SETS.sub(lambda part: r"\s" if part[0] == " " else part[0], text)
    return re.compile(wrappable, _FLAGS)


def _keywords(text: str) -> set[str]:
    """Return plain phrases, one of which is in every match of a regex.

    For each alternative, that is its longest phrase, or else the keywords of a group that must
    match.
    """
    keywords: set[str] = set()
    for outside, groups in _alternatives(re.sub(r"\{[\d,]+\}", "?", text)):
        choices = [{max(_PLAIN_WORDS.findall(outside), key=len, default="")}]
        if min(map(len, choices[0])) < _SHORTEST_GOOD_KEYWORD:
            choices += map(_keywords, groups)
        keywords |= max(choices, key=lambda choice: min(map(len, choice)))
    return keywords


def _alternatives(text: str) -> Iterator[tuple[str, list[str]]]:
    """Split a regex at each top-level `|`.

    For each part, yield the text outside any group, and the insides of the groups that must match.
    """
    outside, groups, depth, opened = "", [], 0, 0
    for position, character in enumerate(f"{text}|"):
        if character == "(":
            depth, opened = depth + 1, opened if depth else position
        elif character == ")" and not (depth := depth - 1):
            start = _GROUP_START.match(text, opened)
            if start and text[position + 1 : position + 2] not in ("?", "*"):
                groups.append(text[start.end() : position])
            outside += "."
        elif character == "|" and not depth:
            yield outside, groups
            outside, groups = "", []
        elif not depth:
            outside += character
