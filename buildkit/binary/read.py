"""Find the binaries in a wheel, a jar or another zip archive, a folder or a single file."""

import os
import stat
import zipfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from buildkit.binary.artifact import Artifact, Binary, Kind
from buildkit.binary.ctypes_calls import PythonFacts, read_python_facts
from buildkit.binary.elf_layout import MAGIC, DamagedElfError
from buildkit.binary.facts import ElfFacts
from buildkit.binary.jar import JavaFacts
from buildkit.binary.loader import load
from buildkit.binary.scan import ANY_LIBRARY_NAME, LFS_POINTER, FileToScan, Scan, scan_all
from buildkit.binary.wheel import Checksum, installed_location, wheel_in
from buildkit.binary.zips import CHUNK_BYTES, Zip, open_zip
from buildkit.core.errors import InputError
from buildkit.core.files import scan_tree

_JAVA_ARCHIVES = (".jar", ".war", ".ear", ".aar", ".nar")
ARCHIVES = (*_JAVA_ARCHIVES, ".zip", ".whl")
_STRONG_HASHES = ("sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s")
_FIX = "Name a wheel, a jar, a folder or an ELF file."
_read_ahead: dict[Path, Future[Artifact]] = {}

Locate = Callable[[str], str]
"""Returns the place where a member is installed."""


def read_artifact(path: Path, *, kernel_paths: bool = False, skip: Path | None = None) -> Artifact:
    """Read a wheel, a jar or another zip archive, a folder or an ELF file.

    `kernel_paths` also searches every byte for paths under /proc and /sys. In a folder, the files
    that lie directly in the resolved folder `skip` are left out.
    """
    early = _read_ahead.pop(path, None)
    return early.result() if early and not kernel_paths else _read(path, kernel_paths, skip)


def read_ahead(wheel: Path) -> None:
    """Start reading a wheel in a thread. The next `read_artifact` of it takes over the result.

    A large wheel takes as long to inflate as the audit's rules take to import, or longer.
    """
    _read_ahead[wheel] = ThreadPoolExecutor(1).submit(_read, wheel, False, None)


def _read(path: Path, kernel_paths: bool, skip: Path | None) -> Artifact:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            return _read_folder(path, kernel_paths, skip)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file.", _FIX)
        if status.st_size == 0:
            raise InputError(f"{path} is empty.", "Download or build it again.")
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                return Artifact(path, "file", (), lfs_pointers=(path.name,))
        if path.suffix.lower() == ".whl":
            return _read_wheel(path, kernel_paths)
        if _is_elf(path):
            return _read_file(path, kernel_paths)
        if path.suffix.lower() in (*_JAVA_ARCHIVES, ".zip") or zipfile.is_zipfile(path):
            return _read_jar(path, kernel_paths)
    except OSError as error:
        where = error.filename or path
        raise InputError(f"Cannot read {where}: {error.strerror}.", "Check the path.") from error
    except MemoryError:
        raise InputError(
            f"There is not enough memory to read {path}.", "Unpack it, and audit its parts."
        ) from None
    raise InputError(f"{path} is neither a zip archive nor an ELF file.", _FIX)


def wheel_binaries(path: Path) -> Mapping[str, ElfFacts]:
    """Return the facts of each program and library in a wheel, by its name there."""
    artifact = read_artifact(path)
    for name, why in artifact.damaged.items():
        raise DamagedElfError(f"{name} in {path} is damaged: {why}.", "Build or download it again.")
    return {binary.path: binary.elf for binary in artifact.binaries}


def archives_in(folder: Path) -> list[Path]:
    """Return the wheels and jars below a folder, each of which is an artifact of its own."""
    named = (it for it in scan_tree(folder) if it.name.lower().endswith((".whl", *_JAVA_ARCHIVES)))
    return sorted(path for path in map(Path, named) if path.is_file())


def binaries_in(folder: Path) -> tuple[Binary, ...]:
    """Return the programs and libraries below a folder. This is quicker than reading all of it."""
    files = (each for each in scan_tree(folder) if each.is_file(follow_symlinks=False))
    sources = (
        _file_source(each.path, each.path.removeprefix(f"{folder}/"))
        for each in files
        if not each.name.endswith((".py", ".pyc")) and _is_elf(each.path)
    )
    return _binaries(scan_all(sources, kernel_paths=False))


def _read_wheel(path: Path, kernel_paths: bool) -> Artifact:
    with open_zip(path) as archive:
        wheel = wheel_in(path, archive)
        sources = []
        for name, entry in archive.members.items():
            recorded = (wheel.record or {}).get(name, Checksum("", "")).digest.partition("=")[0]
            algorithm = recorded if recorded in _STRONG_HASHES else "sha256"
            chunks = partial(archive.chunks, name)
            sources.append(FileToScan(name, entry.file_size, chunks, _may_run(entry), algorithm))
        scans = scan_all(sources, kernel_paths=kernel_paths)
        python = _python_facts(scans)
    contents = {scan.source.name: Checksum(scan.digest, str(scan.source.size)) for scan in scans}
    texts = {s.source.name: s.short_source for s in scans if s.short_source is not None}
    wheel = replace(wheel, contents=contents, short_sources=texts)
    return replace(_artifact(path, "wheel", scans, installed_location), wheel=wheel, python=python)


def _read_jar(path: Path, kernel_paths: bool) -> Artifact:
    java = JavaFacts()
    with open_zip(path) as archive:
        scans = list(_scan_jar(archive, "", java, kernel_paths))
    return replace(_artifact(path, "jar", scans), java=java)


def _scan_jar(archive: Zip, prefix: str, java: JavaFacts, kernel_paths: bool) -> Iterator[Scan]:
    java.add(archive, prefix)
    # Java has no use for a jar's modes: what unpacks a program from one also makes it executable.
    is_java = archive.label.lower().endswith(_JAVA_ARCHIVES)
    sources = (
        FileToScan(
            prefix + name, it.file_size, partial(archive.chunks, name), is_java or _may_run(it)
        )
        for name, it in archive.members.items()
    )
    for scan in scan_all(sources, kernel_paths=kernel_paths):
        name = scan.source.name
        if scan.is_zip and name.lower().endswith(ARCHIVES):
            with archive.nested(name.removeprefix(prefix)) as nested:
                yield from _scan_jar(nested, f"{name}!/", java, kernel_paths)
        elif not name.endswith(".class"):
            yield scan


def _may_run(entry: zipfile.ZipInfo) -> bool:
    return bool(entry.external_attr >> 16 & 0o111)


def _read_folder(folder: Path, kernel_paths: bool, skip: Path | None) -> Artifact:
    root = folder.resolve()
    sources, links = [], {}
    for entry in scan_tree(root):  # by strings, since a Path for each file would take most time
        name = entry.path.removeprefix(os.path.join(root, ""))  # noqa: PTH118
        if skip and Path(entry).parent == skip:
            continue
        if entry.is_symlink():
            if not (path := Path(entry)).exists():
                continue
            if path.resolve().is_relative_to(root):
                links[name] = str(path.resolve().relative_to(root))
                continue
        if entry.is_file() and (
            name.endswith(".py") or ANY_LIBRARY_NAME.search(entry.name) or _is_elf(entry.path)
        ):
            sources.append(_file_source(entry.path, name))
    scans = scan_all(sources, kernel_paths=kernel_paths)
    return replace(_artifact(folder, "folder", scans), links=links, python=_python_facts(scans))


def _read_file(path: Path, kernel_paths: bool) -> Artifact:
    """Read the file, and the libraries that it reaches through $ORIGIN."""
    real = path.resolve()
    scans: dict[str, Scan] = {}
    found: dict[str, Binary] = {}

    def at(location: str) -> Binary | None:
        file = real.parent / location
        if location not in scans and os.path.isfile(file) and _is_elf(file):  # noqa: PTH113
            [scans[location]] = scan_all([_file_source(file, location)], kernel_paths=kernel_paths)
            found.update((binary.location, binary) for binary in _binaries([scans[location]]))
        return found.get(location)

    if root := at(real.name):
        load(root, at, musl=root.elf.libc == "musl")
    return _artifact(path, "file", list(scans.values()))


def _artifact(path: Path, kind: Kind, scans: list[Scan], locate: Locate = str) -> Artifact:
    names = [scan.source.name for scan in scans]
    return Artifact(
        path,
        kind,
        _binaries(scans, locate),
        {scan.source.name: scan.damage for scan in scans if scan.damage},
        foreign_libraries=tuple(scan.source.name for scan in scans if scan.is_foreign_library),
        lfs_pointers=tuple(scan.source.name for scan in scans if scan.is_lfs_pointer),
        has_object_code=any(name.endswith(".a") for name in names)
        or any(scan.elf and scan.elf.kind == "data" for scan in scans),
        python_sources=frozenset(name for name in names if name.endswith(".py")),
    )


def _binaries(scans: list[Scan], locate: Locate = str) -> tuple[Binary, ...]:
    return tuple(
        Binary(source.name, locate(source.name), scan.elf, scan.kernel_paths, source.is_executable)
        for scan, source in ((scan, scan.source) for scan in scans)
        if scan.elf and scan.elf.kind != "data"
    )


def _python_facts(scans: list[Scan]) -> PythonFacts:
    if not any(scan.elf for scan in scans):
        return PythonFacts()
    modules = {scan.source.name: scan.source.chunks for scan in scans if scan.source.is_python}
    return read_python_facts(modules, [s.source.name for s in scans if s.may_load_libraries])


def _is_elf(path: str | Path) -> bool:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.read(len(MAGIC)) == MAGIC


def _file_source(path: str | Path, name: str) -> FileToScan:
    def chunks() -> Iterator[bytes]:
        with open(path, "rb") as file:  # noqa: PTH123
            yield from iter(partial(file.read, min(CHUNK_BYTES, status.st_size + 1)), b"")

    status = os.stat(path)  # noqa: PTH116
    return FileToScan(name, status.st_size, chunks, is_executable=bool(status.st_mode & 0o111))
