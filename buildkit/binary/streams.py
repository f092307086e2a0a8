"""Reading a compressed file at any offset, in bounded memory and nearly always in one pass."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

CHUNK_BYTES = 1 << 20
KEPT_AT_START = 24 << 20
_KEPT_BEHIND = 16 << 20

Chunks = Callable[[], Iterator[bytes]]
"""Starts a pass over a file. Every pass yields the same chunks, none of them empty."""


class Stream:
    """Keeps the start of a file and what was read last.

    Linkers put the loader's tables at the start, and patchelf moves them to the end, beside the
    dynamic segment. Anything else costs another pass. `observers` see each byte once.
    """

    def __init__(self, chunks: Chunks, observers: Sequence[Callable[[bytes], object]] = ()) -> None:
        self._restart = chunks
        self._observers = list(observers)
        self._observed = 0
        self._rewind()

    def add_observer(self, observe: Callable[[bytes], object]) -> None:
        """For one that is chosen by the start of the file, before any more has been read."""
        for _, chunk in self._first:
            observe(chunk)
        self._observers.append(observe)

    def read_at(self, offset: int, length: int) -> bytes:
        end = offset + length
        if self._has_dropped(offset, end):
            self._rewind()
        pieces = [
            chunk[max(offset - start, 0) : end - start]
            for start, chunk in (*self._first, *self._latest)
            if start < end and offset < start + len(chunk)
        ]
        while (start := self._position) < end and (chunk := self._advance()):
            self._keep(start, chunk)
            pieces.append(chunk[max(offset - start, 0) : end - start])
        return b"".join(pieces)

    def is_at_hand(self, offset: int) -> bool:
        """Whether reading there costs no further pass."""
        return not self._has_dropped(offset, offset + 1)

    def finish(self) -> None:
        """Read to the end, where the checksum is. Nothing can be read after this."""
        self._first.clear()
        self._latest.clear()
        while self._advance():
            pass

    def _rewind(self) -> None:
        self._pass = self._restart()
        self._position = 0
        self._first: list[tuple[int, bytes]] = []
        self._latest: deque[tuple[int, bytes]] = deque()

    def _has_dropped(self, offset: int, end: int) -> bool:
        if not self._latest:
            return False
        start, chunk = self._first[-1]
        return max(offset, start + len(chunk)) < min(end, self._latest[0][0])

    def _keep(self, start: int, chunk: bytes) -> None:
        if start < KEPT_AT_START:
            self._first.append((start, chunk))
            return
        self._latest.append((start, chunk))
        while start - self._latest[0][0] > _KEPT_BEHIND:
            self._latest.popleft()

    def _advance(self) -> bytes:
        chunk = next(self._pass, b"")
        self._position += len(chunk)
        if self._position > self._observed:
            self._observed = self._position
            for observe in self._observers:
                observe(chunk)
        return chunk
