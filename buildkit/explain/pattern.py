"""One known error text, and what it means."""

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from buildkit.audit.findings import Finding, Severity, finding
from buildkit.binary.demangle import demangle

Facts = dict[str, str]

_ENDS = r"\s'()\[\]=:,"
_WITH_SPACES = rf"/[^{_ENDS}]*(?:(?:[ ][^/{_ENDS}]+){{1,3}}/[^{_ENDS}]*){{1,4}}"
PATH = rf"(?<![^\s'(\[=:,])(?:{_WITH_SPACES}|[^{_ENDS}]+)"
"""A file's name in a message. It starts at a word's start, which keeps the search linear."""
FILE = rf"(?P<file>{PATH})(?<!error)(?<!exception)"
_LIKE_A_FILE = r"(?=[\w+~-]{0,99}[./])"
IN_FILE = rf"(?:{_LIKE_A_FILE}{FILE}: )?"
IN_LIBRARY = rf"(?:{_LIKE_A_FILE}(?P<library>{PATH}): )?"
NAME = r"(?P<name>[\w./+-]*[\w+])"
RELEASE = r"\d+(?:\.\d+)*"
_FLAGS = re.IGNORECASE | re.ASCII | re.DOTALL
_ESCAPE_OR_SET = re.compile(r"\\.|\[(?:\\.|[^]\\])+\]")
_SPACE_OUTSIDE_SETS = re.compile(f"{_ESCAPE_OR_SET.pattern}| ")
_PLAIN_WORDS = re.compile(r"[\w :/,'-]+(?![?*])")
_GROUP_START = re.compile(r"\((?:\?(?:-i)?:|\?p<\w+>|(?!\?))")
_TELLING = 10
"""A shorter clue is in too many lines, so it is worth looking for several longer ones."""


@dataclass(frozen=True, eq=False)
class ErrorPattern:
    cause: str
    text: str
    """A regex whose named groups are the facts, such as `file`.

    `'` stands for any quote, and a space for any run of white space, line breaks included.
    """
    message: str
    fix: str | None = None
    """Facts are quoted for the shell here. With none, the cause's usual cure serves."""
    _: KW_ONLY
    severity: Severity = "error"
    alongside: str | None = None
    """Lower-case text that must be somewhere in the same log."""
    unless: str | None = None
    """Lower-case text that must be nowhere in it."""
    is_fallback: bool = False
    """It gives way to any other pattern that matches the same words."""
    not_after: re.Pattern[str] | None = None
    """What the lines just before it must not hold."""
    when: Callable[[Facts], bool] | None = None
    """A condition on the facts that a pattern cannot state."""
    follows: tuple[str, ...] = ()
    """The causes of which this is a mere consequence, if the log shows one of them."""
    built_for: str = ""
    derive: Callable[[Facts], Facts] | None = None
    """Adds what follows from the facts."""

    @cached_property
    def clues(self) -> set[str]:
        """Plain words, one of which is in every match. They are quick to search for."""
        return _clues(_ESCAPE_OR_SET.sub(".", self.text.lower()))

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return _compiled(self.text)

    @cached_property
    def gist(self) -> re.Pattern[str]:
        """Found wherever `regex` is, and several times quicker to rule out."""
        return _compiled(self.text.removeprefix(IN_FILE).removeprefix(IN_LIBRARY))

    def to_finding(self, facts: Facts) -> Finding:
        derived = self.derive(facts) if self.derive else {}
        quoted = {name: shlex.quote(value) for name, value in facts.items()}
        fix = self.fix.format_map(quoted | derived) if self.fix else None
        message = demangle(self.message.format_map(facts | derived))
        return finding(
            self.cause, facts.get("file", ""), message, fix, self.severity, built_for=self.built_for
        )


def _compiled(text: str) -> re.Pattern[str]:
    wrappable = _SPACE_OUTSIDE_SETS.sub(lambda part: r"\s" if part[0] == " " else part[0], text)
    return re.compile(wrappable, _FLAGS)


def _clues(text: str) -> set[str]:
    """For each alternative, its longest plain words, or else the clues of a group that it needs."""
    clues: set[str] = set()
    for outside, groups in _alternatives(re.sub(r"\{[\d,]+\}", "?", text)):
        choices = [{max(_PLAIN_WORDS.findall(outside), key=len, default="")}]
        if min(map(len, choices[0])) < _TELLING:
            choices += map(_clues, groups)
        clues |= max(choices, key=lambda choice: min(map(len, choice)))
    return clues


def _alternatives(text: str) -> Iterator[tuple[str, list[str]]]:
    """Of each, the text outside any group, and the insides of the groups that must match."""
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
