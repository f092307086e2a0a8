"""Reading a log of any size and encoding in blocks, and cleaning the lines that matter."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

BLOCK_BYTES = 1 << 18  # small enough to stay in the processor's cache while each clue is sought
_REACH = 1000
"""How much of a line is read on each side of a clue."""

# The escape character itself, or as JSON, Python and `cat -v` spell it.
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_SPELLED_COLOUR = re.compile(rb"(?:\\(?:u001[bB]|x1[bB]|033)|\^\[)\[[0-9;]*[mK]")
_ESCAPED_QUOTE = re.compile(r"""\\+(["'`/])""")
_ESCAPED_BREAK = re.compile(r"\\+[nrt]")
_QUOTES = str.maketrans('`\u2018\u2019\u201c\u201d"', "''''''")
_SPELLED_QUOTE = re.compile(r"&(?:quot|apos|#39|#x27);|\\+u(?:002[27]|0060|201[89cd])")


def blocks(stream: BinaryIO) -> Iterator[bytes]:
    """UTF-8 without colour codes, in pieces that hold whole lines."""
    rest = b""
    for chunk in _as_utf8(stream):
        text = rest + chunk.replace(b"\r", b"\n")
        block, newline, rest = text.rpartition(b"\n")
        if len(rest) > BLOCK_BYTES:  # one endless line: overlap, so that no message is cut in two
            block, rest = text, rest[-2 * _REACH :]
        elif not newline:
            continue
        yield _without_colours(block)
    yield _without_colours(rest)


def line_around(block: bytes, position: int) -> tuple[str, int]:
    """The line at `position`, with every kind of quote as `'`, and where to read on from."""
    start = max(position - _REACH, 0)
    start = max(block.rfind(b"\n", start, position) + 1, start)
    end = block.find(b"\n", position, position + _REACH)
    # A long line may hold further messages, and the last one in reach may be cut short.
    end, onward = (end, end) if end >= 0 else (position + _REACH, position + _REACH // 2)
    line = block[start:end].decode(errors="replace")
    if "\\" in line or "&" in line:
        line = _ESCAPED_BREAK.sub("\n", _ESCAPED_QUOTE.sub(r"\1", _SPELLED_QUOTE.sub("'", line)))
    return line.translate(_QUOTES), onward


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
