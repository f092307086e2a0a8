"""Read each file of an input in one pass: its checksum, its kind, and its facts if it is ELF.

A member of an archive can only be inflated forwards, so all that is wanted of it is taken at once.
"""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from buildkit.binary.ctypes_calls import may_load_libraries
from buildkit.binary.elf import parse_elf
from buildkit.binary.elf_layout import MAGIC, DamagedElfError, ElfFile, section_ranges
from buildkit.binary.facts import ElfFacts, NumpyAbi
from buildkit.binary.fatbins import FatbinFinder
from buildkit.binary.wheel import record_digest
from buildkit.binary.zips import CHUNK_BYTES, Chunks

LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$")
ANY_LIBRARY_NAME = re.compile(rf"{LIBRARY_NAME.pattern}|\.(dll|dylib|jnilib|pyd)$")
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
"""The start of a file that is only Git LFS's pointer to the real one."""

_LINUX_EXTENSION_MODULE = re.compile(r"-linux-(gnu|musl)\w*\.so$")
_EXTENSION_MODULE = re.compile(r"\.(abi3t?|cpython-[^./]+)\.so$")
_TEXT = re.compile(rb"[\s!-~]*")
_MACH_O_AND_PE = (b"\xcf\xfa", b"\xce\xfa", b"\xfe\xed", b"\xca\xfe", b"MZ")
_OTHER_FORMATS = (*_MACH_O_AND_PE, b"\x01", b"\x1f\x8b", b"PK")  # XCOFF, gzip and zip too
_PYTHON_IMPORTERS = ("PyImport_ImportModule", "PyImport_Import", "PyImport_ImportModuleLevelObject")
_READ_ONLY = 4  # PF_R
_HEADER_BYTES = 1024
_LARGEST_MODULE = 1 << 20  # its syntax tree takes a hundred times as much memory
_LARGEST_SHORT_SOURCE = 4096  # room for a licence header
KEPT_AT_START = 24 << 20
_KEPT_BEHIND = 16 << 20
_MAX_THREADS = 4
_WORTH_A_THREAD = 1 << 18
_WORTH_TWO_THREADS = 32 << 20
_CHUNKS_AHEAD = 16
# It must end as text does: compilers also copy the first bytes of strings into instructions.
_KERNEL_PATH = re.compile(rb"/(?<![\w./-]/)(?:proc|sys)/[\w%{}./-]{1,200}+(?=[\0\s'\":,)])")
_LONGEST_KERNEL_PATH = 256

# The strings that each binding to NumPy compiles in.
_NUMPY_2_PACKAGE = b"numpy._core"
_C_API_1, _C_API_2 = b"numpy.core._multiarray_umath\0", b"numpy._core._multiarray_umath\0"
_C_API = b"but this version of numpy is"
_CYTHON_1, _CYTHON_2 = b"numpy.core.umath failed", b"numpy._core.umath failed"
_PYBIND11 = b"pybind11 numpy support"
_RUST_NUMPY = b"src/npyffi/"
_MULTIARRAY_1 = b"numpy.core.multiarray"
_MARKERS = (
    *(_NUMPY_2_PACKAGE, _C_API, _C_API_1, _C_API_2),
    *(_CYTHON_1, _CYTHON_2, _PYBIND11, _RUST_NUMPY, _MULTIARRAY_1),
)
_OLDEST = re.compile(rb"\(NumPy (\d\.\d{1,3})\) but the running NumPy")
_OVERLAP = 4096  # keeps the strings of one function together across chunks


@dataclass(frozen=True)
class FileToScan:
    """A file to be read, in an archive or on disk."""

    name: str
    size: int
    chunks: Chunks
    is_executable: bool = True
    algorithm: str | None = None
    """The hash to take of it, if any."""

    @property
    def is_python(self) -> bool:
        return self.name.endswith(".py") and self.size <= _LARGEST_MODULE


@dataclass
class Scan:
    """What one pass has found in a file."""

    source: FileToScan
    digest: str = ""
    elf: ElfFacts | None = None
    damage: str | None = None
    kernel_paths: frozenset[str] = frozenset()
    is_zip: bool = False
    is_foreign_library: bool = False
    is_lfs_pointer: bool = False
    may_load_libraries: bool = False
    short_source: bytes | None = None
    """The text of a short __init__.py or top-level module, which wheels often share."""


def scan_all(sources: Iterable[FileToScan], *, kernel_paths: bool) -> list[Scan]:
    """Scan the files, and return the results in the order of their names.

    Inflating and hashing release the GIL, so large files go to threads, largest first.
    """
    ordered = sorted(sources, key=lambda source: -source.size)
    pool = ThreadPoolExecutor(_MAX_THREADS)
    try:
        large = [pool.submit(_scan, s, kernel_paths) for s in ordered if s.size >= _WORTH_A_THREAD]
        scans = [_scan(source, kernel_paths) for source in ordered[len(large) :]]
        scans += [future.result() for future in large]
    finally:
        pool.shutdown(cancel_futures=True)
    return sorted(scans, key=lambda scan: scan.source.name)


def _scan(source: FileToScan, kernel_paths: bool) -> Scan:
    scan = Scan(source)
    hasher = hashlib.new(source.algorithm) if source.algorithm else None
    finder = _KernelPathFinder()
    observers: list[Callable[[bytes], object]] = [finder.feed] if kernel_paths else []
    observers += [hasher.update] if hasher else []
    with ExitStack() as stack:
        is_huge = source.size >= _WORTH_TWO_THREADS
        stream = Stream(
            _inflated_ahead(source.chunks, stack) if is_huge else source.chunks, observers
        )
        magic = stream.read_at(0, len(MAGIC))
        scan.is_zip = magic == b"PK\3\4"
        if magic == MAGIC:
            try:
                scan.elf = _read_elf(stream, source)
            except DamagedElfError as error:
                scan.damage = error.cause
            if scan.elf and scan.elf.kind == "data" and _LINUX_EXTENSION_MODULE.search(source.name):
                scan.damage = "it is named like an extension module, but is an object or debug file"
        elif LFS_POINTER.startswith(magic) and stream.read_at(0, len(LFS_POINTER)) == LFS_POINTER:
            scan.is_lfs_pointer = True
        elif _should_be_elf(source.name, magic):
            scan.damage = "it is named like a library, but does not start like an ELF file"
        elif magic.startswith(_MACH_O_AND_PE) and ANY_LIBRARY_NAME.search(source.name):
            scan.is_foreign_library = not _is_dotnet(stream.read_at(0, _HEADER_BYTES))
        elif source.is_python:
            code = stream.read_at(0, source.size)
            scan.may_load_libraries = may_load_libraries(code)
            is_shared = source.name.endswith("/__init__.py") or "/" not in source.name
            if is_shared and source.size <= _LARGEST_SHORT_SOURCE:
                scan.short_source = code
        stream.finish()
    scan.kernel_paths = frozenset(finder.paths)
    if hasher:
        scan.digest = record_digest(hasher.name, hasher.digest())
    return scan


def _read_elf(stream: "Stream", source: FileToScan) -> ElfFacts:
    size = source.size
    fatbins, numpy = FatbinFinder(size), _NumpyFinder()
    stream.add_observer(fatbins.feed)
    # Only the tables show whether it calls Python, and by then a large file's strings have gone
    # past. So a large file is searched on the way if its name or its start suggests that.
    searched = _worth_searching(source, stream) if size > KEPT_AT_START else 0
    if searched:
        stream.add_observer(lambda chunk: numpy.feed(chunk) if numpy.fed < searched else None)
    facts = parse_elf(stream.read_at, size, stream.is_at_hand)
    stream.read_at(size - 1, 1)  # shows the rest to the finder, and keeps the section headers
    elf = ElfFile(stream.read_at, size)
    cuda = fatbins.facts(elf)
    if facts.imports.isdisjoint(_PYTHON_IMPORTERS):
        return replace(facts, cuda=cuda)
    if not searched:
        # After patchelf the names of the sections may be far behind, and not worth another pass.
        sections = section_ranges(elf, ".rodata", at_hand=stream.is_at_hand)
        for strings in sections.values() or _read_only_ranges(elf):
            end = min(strings.stop, size)
            for start in range(strings.start, end, CHUNK_BYTES):
                numpy.feed(stream.read_at(start, min(CHUNK_BYTES, end - start)))
    return replace(facts, cuda=cuda, numpy=numpy.abi())


def _worth_searching(source: FileToScan, stream: "Stream") -> int:
    """Return how many bytes of a large binary to search for NumPy's strings as they go past."""
    if not source.name.rpartition("/")[2].startswith("lib"):
        return source.size
    start = stream.read_at(0, CHUNK_BYTES)
    if b"PyImport_Import" in start:
        with suppress(DamagedElfError):  # patchelf may have moved the program headers
            elf = ElfFile(lambda offset, length: start[offset : offset + length], len(start))
            return max((each.stop for each in _read_only_ranges(elf)), default=0)
    return 0


def _read_only_ranges(elf: ElfFile) -> list[range]:
    """Return the segments that hold string constants. Older linkers put those among the code."""
    segments = [load for load in elf.loads if load.flags == _READ_ONLY] or elf.loads
    return [range(load.offset, load.offset + load.file_size) for load in segments]


def _should_be_elf(name: str, start: bytes) -> bool:
    """Whether a file is named like a library, and is no linker script, link or other system's."""
    if _LINUX_EXTENSION_MODULE.search(name):
        return True
    if not LIBRARY_NAME.search(name) or start.startswith(_OTHER_FORMATS):
        return False
    is_text = len(start) == len(MAGIC) and _TEXT.fullmatch(start)
    is_error_page = start.startswith((b"<", b"{"))  # saved by a download that failed
    return not is_text or is_error_page or bool(_EXTENSION_MODULE.search(name))


def _is_dotnet(start: bytes) -> bool:
    """Whether a PE file is a .NET assembly, which runs on Linux: it has a 15th data directory."""
    optional = int.from_bytes(start[0x3C:0x40], "little") + 24
    entry = optional + (112 if start[optional : optional + 2] == b"\x0b\2" else 96) + 14 * 8
    return start[optional - 24 : optional - 20] == b"PE\0\0" and any(start[entry : entry + 8])


def _inflated_ahead(chunks: Chunks, stack: ExitStack) -> Chunks:
    """Return the same chunks, from a thread that inflates while the caller hashes and searches."""
    worker = stack.enter_context(ThreadPoolExecutor(1))

    def one_pass() -> Iterator[bytes]:
        take = partial(next, chunks(), b"")
        pending = deque(worker.submit(take) for _ in range(_CHUNKS_AHEAD))
        while chunk := pending.popleft().result():
            pending.append(worker.submit(take))
            yield chunk

    return one_pass


class _NumpyFinder:
    """Tells which NumPy a binary was built for, from the strings in its consecutive chunks.

    nanobind reaches arrays through DLPack and the buffer protocol, so it depends on no NumPy's ABI.
    """

    def __init__(self) -> None:
        self.fed = 0
        self._found: set[bytes] = set()
        self._oldest: str | None = None
        self._tail = b""

    def feed(self, chunk: bytes) -> None:
        for text in (self._tail + chunk[:_OVERLAP], chunk):
            if (last := text.rfind(b"numpy")) < 0:  # nearly twice as fast as find
                continue
            near = text[max(text.find(b"numpy") - _OVERLAP, 0) : last + _OVERLAP]
            self._found.update(marker for marker in _MARKERS if marker in near)
            if match := _OLDEST.search(near):
                self._oldest = match[1].decode()
        self._tail, self.fed = chunk[-_OVERLAP:], self.fed + len(chunk)

    def abi(self) -> NumpyAbi | None:
        """Return what the evidence shows, or None for a binary that does not use the ABI."""
        found = self._found
        major: Literal[1, 2] = 2 if _NUMPY_2_PACKAGE in found else 1
        if _C_API in found and found & {_C_API_1, _C_API_2, _MULTIARRAY_1}:
            return NumpyAbi("C API", 2 if _C_API_2 in found else 1, self._oldest)
        if found & {_CYTHON_1, _CYTHON_2}:  # it checks the size of numpy.dtype on import
            return NumpyAbi("Cython", major)
        if _PYBIND11 in found:
            return NumpyAbi("pybind11", 1 if major == 1 and _MULTIARRAY_1 in found else 2)
        if _RUST_NUMPY in found and found & {_MULTIARRAY_1, _NUMPY_2_PACKAGE}:
            return NumpyAbi("rust-numpy", major)
        return None


class _KernelPathFinder:
    """Collects the paths under /proc and /sys from consecutive chunks of a file."""

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self._tail = b""

    def feed(self, chunk: bytes) -> None:
        text = self._tail + chunk
        matches = _KERNEL_PATH.finditer(text, 1 if self._tail else 0)
        self.paths.update(match[0].decode() for match in matches)
        self._tail = text[-_LONGEST_KERNEL_PATH:]


class Stream:
    """Reads a compressed file at any offset, in bounded memory and nearly always in one pass.

    It keeps the start of the file and what was read last. Linkers put the loader's tables at the
    start, and patchelf moves them to the end, beside the dynamic segment. Anything else costs
    another pass. `observers` see each byte once.
    """

    def __init__(self, chunks: Chunks, observers: Sequence[Callable[[bytes], object]] = ()) -> None:
        self._restart = chunks
        self._observers = list(observers)
        self._observed = 0
        self._pass: Iterator[bytes]
        self._rewind()
        self._furthest = self._pass
        """The pass that has come as far as `_observed`."""

    def add_observer(self, observe: Callable[[bytes], object]) -> None:
        """Add an observer late. Only the start of the file may have been read so far."""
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
        self._pass, self._position = self._furthest, self._observed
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
            self._furthest, self._observed = self._pass, self._position
            for observe in self._observers:
                observe(chunk)
        return chunk
