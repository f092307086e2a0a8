"""One pass over one file: its checksum, and its facts if it is ELF."""

import hashlib
import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace

from buildkit.binary.ctypes_calls import may_load_libraries
from buildkit.binary.elf import parse_elf
from buildkit.binary.elf_layout import MAGIC, DamagedElfError, Image, section_ranges
from buildkit.binary.facts import ElfFacts
from buildkit.binary.fatbins import FatbinFinder
from buildkit.binary.numpy_abi import NumpyFinder
from buildkit.binary.wheel import record_digest
from buildkit.binary.zips import CHUNK_BYTES, KEPT_AT_START, Chunks, Stream

LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$")
ANY_LIBRARY_NAME = re.compile(rf"{LIBRARY_NAME.pattern}|\.(dll|dylib|jnilib|pyd)$")

_LINUX_EXTENSION_MODULE = re.compile(r"-linux-(gnu|musl)\w*\.so$")
_EXTENSION_MODULE = re.compile(r"\.(abi3t?|cpython-[^./]+)\.so$")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_TEXT = re.compile(rb"[\s!-~]*")
_MACH_O_AND_PE = (b"\xcf\xfa", b"\xce\xfa", b"\xfe\xed", b"\xca\xfe", b"MZ")
_OTHER_FORMATS = (*_MACH_O_AND_PE, b"\x01", b"\x1f\x8b", b"PK")  # XCOFF, gzip and zip too
_PYTHON_IMPORTERS = ("PyImport_ImportModule", "PyImport_Import", "PyImport_ImportModuleLevelObject")
_HEADER_BYTES = 1024
_LARGEST_MODULE = 1 << 20  # its syntax tree takes a hundred times as much memory
_LARGEST_SHORT_SOURCE = 4096  # room for a licence header
_MAX_THREADS = 4
_WORTH_A_THREAD = 1 << 18
_WORTH_A_HASHING_THREAD = 32 << 20
# It must end as text does: compilers also copy the first bytes of strings into instructions.
_KERNEL_PATH = re.compile(rb"/(?<![\w./-]/)(?:proc|sys)/[\w%{}./-]{1,200}+(?=[\0\s'\":,)])")
_LONGEST_KERNEL_PATH = 256


@dataclass(frozen=True)
class Source:
    name: str
    size: int
    chunks: Chunks
    algorithm: str | None = None
    """The hash to take of it, if any."""
    is_executable: bool = True

    @property
    def is_python(self) -> bool:
        return self.name.endswith(".py") and self.size <= _LARGEST_MODULE


@dataclass
class Scan:
    source: Source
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


def scan_all(sources: Iterable[Source], *, kernel_paths: bool) -> list[Scan]:
    """Inflating and hashing release the GIL, so large files go to threads, largest first."""
    ordered = sorted(sources, key=lambda source: -source.size)
    pool = ThreadPoolExecutor(_MAX_THREADS)
    try:
        large = [pool.submit(_scan, s, kernel_paths) for s in ordered if s.size >= _WORTH_A_THREAD]
        scans = [_scan(source, kernel_paths) for source in ordered[len(large) :]]
        scans += [future.result() for future in large]
    finally:
        pool.shutdown(cancel_futures=True)
    return sorted(scans, key=lambda scan: scan.source.name)


def _scan(source: Source, kernel_paths: bool) -> Scan:
    scan = Scan(source)
    hasher = hashlib.new(source.algorithm) if source.algorithm else None
    finder = _KernelPathFinder()
    observers: list[Callable[[bytes], object]] = [finder.feed] if kernel_paths else []
    with ExitStack() as stack:
        if hasher and source.size >= _WORTH_A_HASHING_THREAD:
            observers.append(_one_step_behind(hasher.update, stack))
        elif hasher:
            observers.append(hasher.update)
        stream = Stream(source.chunks, observers)
        magic = stream.read_at(0, len(MAGIC))
        scan.is_zip = magic == b"PK\3\4"
        if magic == MAGIC:
            try:
                scan.elf = _read_elf(stream, source)
            except DamagedElfError as error:
                scan.damage = error.cause
            if scan.elf and scan.elf.kind == "data" and _LINUX_EXTENSION_MODULE.search(source.name):
                scan.damage = "it is named like an extension module, but is an object or debug file"
        elif _LFS_POINTER.startswith(magic) and is_lfs_pointer(stream.read_at(0, _HEADER_BYTES)):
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


def _read_elf(stream: Stream, source: Source) -> ElfFacts:
    size = source.size
    fatbins, numpy = FatbinFinder(size), NumpyFinder()
    stream.add_observer(fatbins.feed)
    # Only the tables show whether it calls Python, and by then a large file's strings have gone
    # past. So a large file that is named like a module is searched on the way.
    is_searched = size > KEPT_AT_START and not source.name.rpartition("/")[2].startswith("lib")
    if is_searched:
        stream.add_observer(numpy.feed)
    facts = parse_elf(stream.read_at, size, stream.is_at_hand)
    stream.read_at(size - 1, 1)  # shows the rest to the finder, and keeps the section headers
    image = Image(stream.read_at, size)
    cuda = fatbins.facts(image)
    if facts.imports.isdisjoint(_PYTHON_IMPORTERS):
        return replace(facts, cuda=cuda)
    if not is_searched:
        strings = section_ranges(image, ".rodata").get(".rodata", range(size))
        end = min(strings.stop, size)
        for start in range(strings.start, end, CHUNK_BYTES):
            numpy.feed(stream.read_at(start, min(CHUNK_BYTES, end - start)))
    return replace(facts, cuda=cuda, numpy=numpy.abi())


def _should_be_elf(name: str, start: bytes) -> bool:
    """Linker scripts, packed links and other systems' libraries may also end in .so."""
    if _LINUX_EXTENSION_MODULE.search(name):
        return True
    if not LIBRARY_NAME.search(name) or start.startswith(_OTHER_FORMATS):
        return False
    is_text = len(start) == len(MAGIC) and _TEXT.fullmatch(start)
    is_error_page = start.startswith((b"<", b"{"))  # saved by a download that failed
    return not is_text or is_error_page or bool(_EXTENSION_MODULE.search(name))


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(_LFS_POINTER)


def _is_dotnet(start: bytes) -> bool:
    """An assembly is a PE file too, but runs on Linux. Its 15th data directory is not empty."""
    optional = int.from_bytes(start[0x3C:0x40], "little") + 24
    entry = optional + (112 if start[optional : optional + 2] == b"\x0b\2" else 96) + 14 * 8
    return start[optional - 24 : optional - 20] == b"PE\0\0" and any(start[entry : entry + 8])


def _one_step_behind(work: Callable[[bytes], None], stack: ExitStack) -> Callable[[bytes], None]:
    """Do `work` on each chunk in another thread, while the next is being inflated."""
    worker = stack.enter_context(ThreadPoolExecutor(1))
    pending: Future[None] | None = None

    def hand_over(chunk: bytes) -> None:
        nonlocal pending
        if pending:
            pending.result()
        pending = worker.submit(work, chunk)

    return hand_over


class _KernelPathFinder:
    def __init__(self) -> None:
        self.paths: set[str] = set()
        self._tail = b""

    def feed(self, chunk: bytes) -> None:
        text = self._tail + chunk
        matches = _KERNEL_PATH.finditer(text, 1 if self._tail else 0)
        self.paths.update(match[0].decode() for match in matches)
        self._tail = text[-_LONGEST_KERNEL_PATH:]
