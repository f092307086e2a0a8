"""Read a large log in blocks of plain text, and find the passages around given keywords.

Reading undoes what terminals, JSON and web pages do to a program's output: colours, escapes,
markup, and lines that were wrapped in the middle of a word.
"""

import codecs
import html
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import BinaryIO

from buildkit.core.errors import InputError

# The escape character itself, or as `cat -v` and shell scripts spell it.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SPELLED_COLOUR = re.compile(r"(?:\\033|\^\[)\[[0-9;]*[mK]")
_BACKSLASHES = re.compile(r"\\\\+")
_CHARACTER_CODE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x(1[bB]|a0))")
_ESCAPES = {r"\n": "\n", r"\r": "\n", r"\t": " ", **{f"\\{each}": each for each in "\"'`/"}}
_ENTITY = re.compile(r"&#?\w{2,8};")
_TYPOGRAPHY = {
    "\u200b\u200c\u200d\u2060\ufeff\xad": "",
    "\xa0\u2002\u2003\u2007\u2009\u202f\u3000": " ",
    "\u2018\u2019\u201c\u201d": "'",
    "\u2010\u2011\u2212": "-",
    "\x85\u2028\u2029": "\n",
}
_PLAIN = {"\r\n": "\n", "\r": "\n", "<br>": "\n", "\t": " ", "`": "'", '"': "'", "**": ""}
_REPLY_MARKS = re.compile(r"\n(?:> ?)+")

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

LOG_BYTES = 1 << 30
BLOCK_BYTES = 1 << 18  # small enough to stay in the processor's cache while each keyword is sought
REACH = 1000
"""How far a message may extend on each side of its keyword."""
_NEAR = 160
"""Lines within this distance of a keyword may be wrapped parts of its message."""


@dataclass(frozen=True)
class Block:
    """A part of the log, as plain text.

    A message that starts outside `start` to `end` belongs to a neighbouring block.
    """

    text: str
    start: int
    end: int

    @cached_property
    def _folded(self) -> bytes:
        """The text in lower case and on one line, with each character where it was."""
        return self.text.encode("ascii", "replace").lower().replace(b"\n", b" ")

    @cached_property
    def _vocabulary(self) -> bytes:
        """The distinct words. Logs repeat their words, so this is quicker to search."""
        return b" ".join(set(self._folded.split()))

    def contains(self, keyword: str) -> bool:
        words = keyword.encode().split()
        return all(word in self._vocabulary for word in words) and keyword.encode() in self._folded

    def passages(self, keywords: Iterable[str]) -> Iterator[tuple[int, int, int]]:
        """Yield the start, first keyword and end of each run of lines around the keywords."""
        for keyword in filter(self.contains, keywords):
            position = self._folded.find(sought := keyword.encode())
            while position >= 0:
                # Clues that follow closely share a passage, so that no text is searched twice.
                last = self._folded.rfind(sought, position, position + REACH + len(sought))
                yield self._line_start(position), position, self._line_end(last)
                position = self._folded.find(sought, last + 1)

    def _line_start(self, position: int) -> int:
        earliest = max(position - REACH, 0)
        return max(self.text.rfind("\n", earliest, max(position - _NEAR, 0)), earliest)

    def _line_end(self, position: int) -> int:
        end = self.text.find("\n", position + _NEAR, position + REACH)
        return end if end >= 0 else position + REACH


def read_blocks(stream: BinaryIO, unwrap: Callable[[str], str]) -> Iterator[Block]:
    """Yield the log in blocks that overlap, so that every message is whole in one of them."""
    text, start = "", 0
    for piece in _pieces(stream):
        if len(text) > 4 * REACH:
            yield Block(text, start, len(text) - 2 * REACH)
            text, start = text[-3 * REACH :], REACH
        text = single_spaced(text + unwrap(plain_text(piece)))
    yield Block(text, start, len(text))


def _pieces(stream: BinaryIO) -> Iterator[str]:
    """Decode the log in pieces that end with a line or a word, so no escape is cut in two."""
    chunks = _chunks(stream)
    first = next(chunks, b"")
    held = ""
    encoding = _utf16_kind(first) or "utf-8-sig"
    for chunk in codecs.iterdecode(chain([first], chunks), encoding, errors="replace"):
        if len(held) >= BLOCK_BYTES // 4:
            cut = held.rfind("\n") + 1 or held.rfind(" ") + 1 or len(held)
            yield held[:cut]
            held = held[cut:]
        held += chunk
    yield held


def check_log_size(size: int) -> None:
    """Fail if a log is larger than the limit."""
    if size > LOG_BYTES:
        raise InputError(
            f"The log is beyond buildkit's limit of {LOG_BYTES >> 30} GiB.",
            "Pass its end, as in: tail -c 100M LOG | buildkit explain -",
        )


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    """Yield the log's bytes, without the holes of zeros that log rotation leaves."""
    size = 0
    while chunk := stream.read(BLOCK_BYTES):
        check_log_size(size := size + len(chunk))
        if chunk != bytes(len(chunk)):
            yield chunk


def _utf16_kind(start: bytes) -> str | None:
    """Return the name of the encoding if the log starts like UTF-16."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # The tail of such a file has no mark, but every other byte of its ASCII is zero.
    even, odd = start[0:400:2], start[1:400:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0):
        return "utf-16-be"
    return None


def plain_text(text: str) -> str:
    """Remove colours, escapes and markup. Every kind of quote becomes `'`."""
    if "\\" in text:
        text = _CHARACTER_CODE.sub(_character, _BACKSLASHES.sub(r"\\", text))
        text = _replaced(text, _ESCAPES)
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "\\" in text or "^" in text:
        text = _SPELLED_COLOUR.sub("", text)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if not text.isascii():
        for characters, plain in _TYPOGRAPHY.items():
            text = _replaced(text, dict.fromkeys(characters, plain))
    text = _replaced(text, _PLAIN)
    return _REPLY_MARKS.sub("\n", f"\n{text}")[1:] if ">" in text else text


def single_spaced(text: str) -> str:
    """Shorten each run of white space to one line break if it has any, else to one space."""
    for run, single in (("  ", " "), (" \n", "\n"), ("\n ", "\n"), ("\n\n", "\n")):
        while run in text:
            text = text.replace(run, single)
    return text


def _character(code: re.Match[str]) -> str:
    return chr(int(code[1] or code[2], 16)).encode(errors="replace").decode()


def _replaced(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        if old[0] in text:  # one character is found many times quicker than two
            text = text.replace(old, new)
    return text


class Unwrapper:
    """Joins words that a terminal or an editor has cut at the end of a line.

    It judges each line break by the words in the messages that it is given. A break between two
    words can stay, since a space in a pattern matches it.
    """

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
        """Return the lines of this width that end inside a word, if the text was so wrapped."""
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
