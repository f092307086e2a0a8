"""The known error messages: load them from patterns/*.toml, and turn a match into a finding.

patterns/common.toml describes the format.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from buildkit.audit.findings import Finding, Severity, finding, read_toml
from buildkit.binary.symbols import demangle
from buildkit.explain import facts as fact_functions
from buildkit.explain.facts import Facts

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


@cache
def error_patterns() -> list[ErrorPattern]:
    """Return every pattern. The files are read on first use, since most builds never fail."""
    common = read_toml("buildkit.explain", "patterns/common.toml")
    patterns: list[ErrorPattern] = []
    for name in common["files"]:
        document = read_toml("buildkit.explain", f"patterns/{name}.toml")
        fragments = common["fragments"] | document.get("fragments", {})
        for entry in document["pattern"]:
            patterns += _patterns_of(entry, fragments, common["groups"])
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
