"""Reading a compressed file at any offset, in bounded memory and nearly always in one pass."""

from collections.abc import Callable, Iterator, Sequence

CHUNK_BYTES = 2 << 20
_KEPT_AT_START = 12
_KEPT_BEHIND = 8

Chunks = Callable[[], Iterator[bytes]]
"""Starts a pass over a file. Every chunk but the last has CHUNK_BYTES."""


class Stream:
    """Keeps the first chunks and the latest ones.

    Linkers put the loader's tables at the start of a file, and patchelf moves them to the end,
    beside the dynamic segment. Anything else costs another pass. `observers` see each byte once.
    """

    def __init__(self, chunks: Chunks, observers: Sequence[Callable[[bytes], object]] = ()) -> None:
        self._restart = chunks
        self._observers = observers
        self._pass = chunks()
        self._next = 0
        self._observed = 0
        self._kept: dict[int, bytes] = {}

    def read_at(self, offset: int, length: int) -> bytes:
        end = offset + length
        return b"".join(
            self._chunk(start // CHUNK_BYTES)[max(offset - start, 0) : end - start]
            for start in range(offset - offset % CHUNK_BYTES, end, CHUNK_BYTES)
        )

    def finish(self) -> None:
        """Read to the end, where the checksum is."""
        self._kept.clear()
        while self._advance():
            pass

    def _chunk(self, index: int) -> bytes:
        if index not in self._kept and index < self._next:
            self._pass, self._next = self._restart(), 0
            self._kept = {i: chunk for i, chunk in self._kept.items() if i < _KEPT_AT_START}
        while index not in self._kept:
            current = self._next
            self._kept[current] = self._advance()
            if current - _KEPT_BEHIND >= _KEPT_AT_START:
                self._kept.pop(current - _KEPT_BEHIND, None)
        return self._kept[index]

    def _advance(self) -> bytes:
        chunk = next(self._pass, b"")
        if self._next == self._observed:
            self._observed += 1
            for observe in self._observers:
                observe(chunk)
        self._next += 1
        return chunk
