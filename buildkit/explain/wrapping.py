"""Mending the words that a terminal or an editor has cut at the end of a line.

A break between two words needs no mending, since a space in a pattern matches it.
"""

import re
from collections.abc import Iterable
from itertools import pairwise

_NARROWEST, _WIDEST = 30, 250
_USUAL_WIDTHS = {64, 72, 76, 78, 79, 132, *range(_NARROWEST, _WIDEST, 10)}
_TERMINALS = {80, 100, 120}
"""These are tried even where some lines are longer, as in a report with a pasted log."""
_AFTER_HYPHEN = re.compile(r"-(?<=[\w'-]-)\n(?=\w)")

# The rest are matched against a line's last word, a line break, and the start of the next line.
_LETTERS = re.compile(r"([a-z]+)\n([a-z]+)")
_PUNCTUATION = re.compile(r"\(\n|\S\n(?:[:,;)]|'(?![\w/.-]))")
_WHOLE_WORDS = re.compile(r"(?:[(<']?([a-z]{2,})|.*)\n(?:([a-z]{3,})(?=[ :,]|\.?$))?")
_FINISHED = re.compile(r"(?:^|[,;)]|\w'|(?<!:):|\.so(?:\.\d+)*)\n(?![\d.]+[.: ])|\n(?:\s|$)")
_NEW_MESSAGE = re.compile(
    r"\n(?:[\[$#]|\d\d[:/-]\d\d|\d{4}-|[\w.]*(?:Error|Exception|Warning)\b|[A-Z][a-z]+ |[a-z]+: )"
)
# A quotation or a bracket is open, a path goes on, or two parts of an identifier meet.
_UNFINISHED = re.compile(
    r"^[('\[][^')\]]*\n|^/\S*\n[^\s/]*[/.]|\w\n(?:[a-z]*[\d_A-Z]\w*(?:$|[, ])|\w+, version)"
)


class Unwrapper:
    """Judges each break by the words in the messages that it knows."""

    def __init__(self, messages: Iterable[str]) -> None:
        self._words = set(re.findall("[a-z]+", re.sub(r"\\.", " ", " ".join(messages)).lower()))

    def unwrap(self, text: str) -> str:
        lines = text.split("\n")
        lengths = set(map(len, lines))
        longest = max(lengths)
        widths = (w for w in lengths & {longest, *_TERMINALS} if _NARROWEST <= w <= _WIDEST)
        if cuts := {i for width in widths for i in self._cuts(lines, width, width == longest)}:
            text = "".join(line if i in cuts else f"{line}\n" for i, line in enumerate(lines))[:-1]
        return _AFTER_HYPHEN.sub("-", text)

    def _cuts(self, lines: list[str], width: int, is_longest: bool) -> list[int]:
        """The lines of this width that end inside a word, if the text was wrapped at it."""
        breaks = {
            i: f"{line.rpartition(' ')[2]}\n{following}"
            for i, (line, following) in enumerate(pairwise(lines))
            if len(line) == width and line[:8] != following[:8]  # else it is a similar message
        }
        certain = [i for i, around in breaks.items() if self._is_cut(around)]
        likely = [i for i, around in breaks.items() if not self._is_between_words(around)]
        is_plausible = width in _USUAL_WIDTHS or any(
            i + 1 in breaks or _UNFINISHED.search(breaks[i]) for i in likely
        )
        return certain + likely if certain or (is_longest and is_plausible) else []

    def _is_cut(self, around: str) -> bool:
        halves = _LETTERS.search(around.lower())
        if halves and halves[1] + halves[2] in self._words:
            return halves.groups() != ("not", "found")  # CMake spells that as one word
        return bool(_PUNCTUATION.search(around))

    def _is_between_words(self, around: str) -> bool:
        whole = _WHOLE_WORDS.match(around.lower())
        is_known = whole and not self._words.isdisjoint(filter(None, whole.groups()))
        return bool(is_known or _FINISHED.search(around) or _NEW_MESSAGE.search(around))
