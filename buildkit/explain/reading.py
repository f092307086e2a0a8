"""Reading a log of any size and encoding in blocks, and cleaning the lines that matter."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO, NamedTuple

BLOCK_BYTES = 1 << 18  # small enough to stay in the processor's cache while each clue is sought
_REACH = 1500
"""How much of a line is read on each side of a clue."""
_MARGIN = _REACH // 3
"""This near to where a line was cut, a message may be incomplete."""

# The escape character itself, or as JSON, Python and `cat -v` spell it.
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_SPELLED_COLOUR = re.compile(rb"(?:\\(?:u001[bB]|x1[bB]|033)|\^\[)\[[0-9;]*[mK]")
_ESCAPED_QUOTE = re.compile(r"""\\+(["'`/])""")
_ESCAPED_BREAK = re.compile(r"\\+[nrt]")
_QUOTES = str.maketrans('`\u2018\u2019\u201c\u201d"', "''''''")
_SPELLED_QUOTE = re.compile(r"&(?:quot|apos|#39|#x27);|\\+u(?:002[27]|0060|201[89cd])")


class Block(NamedTuple):
    """UTF-8 without colour codes. What is outside `start` to `end` belongs to its neighbours."""

    text: bytes
    start: int
    end: int
    preceding: bytes = b""


class Line(NamedTuple):
    """Every kind of quote in it is `'`. Only a message within `start` to `end` is surely whole."""

    text: str
    start: int
    end: int
    preceding: bytes


def blocks(stream: BinaryIO) -> Iterator[Block]:
    """Pieces that hold whole lines, or that overlap where one line is longer than a block."""
    rest, start, preceding = b"", 0, b""
    for chunk in _as_utf8(stream):
        text = _without_colours(rest + chunk.replace(b"\r", b"\n"))
        whole, _, rest = text.rpartition(b"\n")
        if len(rest) > BLOCK_BYTES:
            yield Block(text, start, len(text) - 2 * _REACH)
            rest, start = rest[-4 * _REACH :], 2 * _REACH
        elif whole:
            yield Block(whole, start, len(whole), preceding)
            start, preceding = 0, whole[-_REACH:]
    yield Block(rest, start, len(rest), preceding)


def lines_with(clue: bytes, block: Block, lowered: bytes) -> Iterator[tuple[int, Line]]:
    """The lines that hold `clue`, with its position. `lowered` is the block in lower case."""
    text = block.text
    position = lowered.find(clue, block.start)
    while 0 <= position < block.end:
        earliest, latest = max(position - _REACH, 0), position + _REACH
        before, after = text.rfind(b"\n", earliest, position), text.find(b"\n", position, latest)
        is_cut_at_end = after < 0 and latest < len(text)
        end = after if after >= 0 else latest
        line = _unescaped(text[max(before + 1, earliest) : end].decode(errors="replace"))
        first = _MARGIN if before < 0 < earliest else 0
        last = len(line) - (_MARGIN if is_cut_at_end else 0)
        preceding = text[earliest:position] if earliest else block.preceding + text[:position]
        yield position, Line(line, first, last, preceding[-_REACH:])
        position = lowered.find(clue, position + _MARGIN // 2 if is_cut_at_end else end)


def _unescaped(line: str) -> str:
    if "\\" in line or "&" in line:
        line = _ESCAPED_BREAK.sub("\n", _ESCAPED_QUOTE.sub(r"\1", _SPELLED_QUOTE.sub("'", line)))
    return line.translate(_QUOTES)


def _without_colours(block: bytes) -> bytes:
    if b"\x1b" in block:
        block = _COLOUR.sub(b"", block)
    if b"\\" in block or b"^" in block:
        block = _SPELLED_COLOUR.sub(b"", block)
    return block


def _as_utf8(stream: BinaryIO) -> Iterator[bytes]:
    first = stream.read(BLOCK_BYTES)
    rest = iter(lambda: stream.read(BLOCK_BYTES), b"")
    if encoding := _utf16_kind(first):
        for text in codecs.iterdecode(chain([first], rest), encoding, errors="replace"):
            yield text.encode()
    else:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from rest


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
