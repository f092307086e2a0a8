"""One known error text, and what it means."""

import re
import shlex
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from buildkit.audit.catalog import Severity
from buildkit.audit.report import Finding
from buildkit.binary.demangling import demangle
from buildkit.explain.catalog import finding

Facts = dict[str, str]

_ENDS = r"\s'()\[\]=:,"
_WITH_SPACES = rf"/[^{_ENDS}]*(?:(?: [^/{_ENDS}]+){{1,3}}/[^{_ENDS}]*){{1,4}}"
PATH = rf"(?<![^\s'(\[=:,])(?:{_WITH_SPACES}|[^{_ENDS}]+)"
"""A file's name in a message. It starts at a word's start, which keeps the search linear."""
FILE = rf"(?P<file>{PATH})(?<!error)(?<!exception)"
IN_FILE = rf"(?:{FILE}: )?"
IN_LIBRARY = rf"(?:(?P<library>{PATH}): )?"
_FLAGS = re.IGNORECASE | re.ASCII
_ESCAPE_SET_OR_GROUP = re.compile(r"\\.|\[(?:\\.|[^]\\])+\]|\((?:[^()\\[])*\)")


@dataclass(frozen=True, eq=False)
class ErrorPattern:
    cause: str
    text: str
    """A regex whose named groups are the facts, such as `file`. Every quote in it is `'`."""
    message: str
    fix: str | None = None
    """Facts are quoted for the shell here. With none, the cause's usual cure serves."""
    _: KW_ONLY
    severity: Severity = "error"
    alongside: str | None = None
    """Lower-case text that must be somewhere in the same log."""
    unless: str | None = None
    """Lower-case text that must be nowhere in it."""
    not_after: re.Pattern[bytes] | None = None
    """What the lines just before it must not hold."""
    when: Callable[[Facts], bool] | None = None
    """A condition on the facts that a pattern cannot state."""
    follows: tuple[str, ...] = ()
    """The causes of which this is a mere consequence, if the log shows one of them."""
    derive: Callable[[Facts], Facts] | None = None
    """Adds what follows from the facts."""

    @cached_property
    def clues(self) -> set[str]:
        """The longest plain words of each alternative. They are quick to search for."""
        text = self.text.lower()
        while _ESCAPE_SET_OR_GROUP.search(text):
            text = _ESCAPE_SET_OR_GROUP.sub(".", text)
        return {max(re.findall(r"[\w :/-]+(?![?*{])", each), key=len) for each in text.split("|")}

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.text, _FLAGS)

    @cached_property
    def gist(self) -> re.Pattern[str]:
        """Found wherever `regex` is, and several times quicker to rule out."""
        return re.compile(self.text.removeprefix(IN_FILE).removeprefix(IN_LIBRARY), _FLAGS)

    def to_finding(self, facts: Facts) -> Finding:
        derived = self.derive(facts) if self.derive else {}
        quoted = {name: shlex.quote(value) for name, value in facts.items()}
        fix = self.fix.format_map(quoted | derived) if self.fix else None
        message = demangle(self.message.format_map(facts | derived))
        return finding(self.cause, facts.get("file", ""), message, fix, self.severity)
