"""Reading a large log of any encoding in blocks, and finding the passages that matter."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import BinaryIO

from buildkit.core.errors import InputError
from buildkit.explain.cleaning import cleaned, single_spaced

LOG_BYTES = 1 << 30
BLOCK_BYTES = 1 << 18  # small enough to stay in the processor's cache while each clue is sought
REACH = 1000
"""How far a message may extend on each side of its clue."""
_NEAR = 160
"""Lines within this distance of a clue may be wrapped parts of its message."""


@dataclass(frozen=True)
class Block:
    """Clean text. A message that starts outside `start` to `end` belongs to a neighbour."""

    text: str
    start: int
    end: int

    @cached_property
    def _folded(self) -> bytes:
        """In lower case and on one line, with each character where it was."""
        return self.text.encode("ascii", "replace").lower().replace(b"\n", b" ")

    @cached_property
    def _vocabulary(self) -> bytes:
        """Logs repeat their words, so most clues are ruled out sooner here than in the text."""
        return b" ".join(set(self._folded.split()))

    def holds(self, clue: str) -> bool:
        words = clue.encode().split()
        return all(word in self._vocabulary for word in words) and clue.encode() in self._folded

    def passages(self, clues: Iterable[str]) -> Iterator[tuple[int, int, int]]:
        """The start of each stretch of lines around these clues, its first clue, and its end."""
        for clue in filter(self.holds, clues):
            position = self._folded.find(sought := clue.encode())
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


def blocks(stream: BinaryIO, unwrap: Callable[[str], str]) -> Iterator[Block]:
    """They overlap, so that every message is whole in one of them."""
    text, start = "", 0
    for piece in _pieces(stream):
        if len(text) > 4 * REACH:
            yield Block(text, start, len(text) - 2 * REACH)
            text, start = text[-3 * REACH :], REACH
        text = single_spaced(text + unwrap(cleaned(piece)))
    yield Block(text, start, len(text))


def _pieces(stream: BinaryIO) -> Iterator[str]:
    """Each ends with a line, or failing that with a word, so that no escape is cut in two."""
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
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # The tail of such a file has no mark, but every other byte of its ASCII is zero.
    even, odd = start[0:400:2], start[1:400:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0):
        return "utf-16-be"
    return None
