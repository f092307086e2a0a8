"""Deciding what changes in each binary.

Finding the libraries that a wheel lacks, and copying them into it.
"""

import os
import posixpath
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from buildkit.audit.rules.layout import wants_executable_stack
from buildkit.audit.rules.libraries import bundled_copy, origin_entry, sibling_copy, unmet_links
from buildkit.audit.rules.versions import has_version
from buildkit.audit.subject import Subject
from buildkit.audit.target import COMPILER_RUNTIME, GLIBC_OWN_NAME, GPU_DRIVER, LIBPYTHON, Target
from buildkit.binary import Binary, DamagedElfError, ElfFacts, read_elf
from buildkit.binary.loader import ORIGIN, Link, search_entries
from buildkit.binary.wheel import SITE_PACKAGES, WheelFacts, installed_location
from buildkit.core.context import Context
from buildkit.core.files import file_digest
from buildkit.repair.patchelf import Edit, may_execute_its_stack
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import choose_compilers, get_compilers

_ZLIB = "libz.so.1"  # the libgfortran in NumPy's and SciPy's wheels needs it

_ALPINE_ARCHES = {"armv7l": "armv7", "i686": "x86"}


class LibraryFinder:
    def __init__(
        self,
        target: Target,
        library_dirs: Sequence[Path],
        runtime_folders: Callable[[], Sequence[Path]] = tuple,
    ) -> None:
        """`runtime_folders` is asked for zlib or a compiler's runtime, if no other copy fits."""
        self._target = target
        self._library_dirs = library_dirs
        self._runtime_folders = runtime_folders
        self.origins: dict[Binary, Path] = {}
        """Where each copy came from."""

    def find(self, name: str, requester: Binary) -> tuple[Path, ElfFacts] | None:
        """The first copy that can load on the target, or else the first, for the audit to name."""
        if GLIBC_OWN_NAME.fullmatch(posixpath.basename(name)):
            return None  # a part of libc works only with the rest of that very libc
        files = self._candidates(name, requester)
        if COMPILER_RUNTIME.fullmatch(name) or name == _ZLIB:
            files = chain(files, self._from_toolchain(name))
        first = None
        for file in files:
            # A file may be a linker script, or be for another processor.
            with suppress(DamagedElfError, OSError):
                if not file.is_file():
                    continue
                elf = read_elf(file)
                if elf.kind == "library" and self._target.fits(Binary(name, name, elf)):
                    if self._is_old_enough(elf):
                        return file, elf
                    first = first or (file, elf)
        return first

    def _is_old_enough(self, elf: ElfFacts) -> bool:
        needs = (need for need in elf.version_needs if self._target.has_library(need.library))
        return all(need.weak or has_version(self._target, need.version) for need in needs)

    def _from_toolchain(self, name: str) -> Iterator[Path]:
        yield from (folder / name for folder in self._runtime_folders())

    def _candidates(self, name: str, requester: Binary) -> Iterator[Path]:
        yield from (folder / posixpath.basename(name) for folder in self._library_dirs)
        if name.startswith("/"):
            yield Path(name)
        for entry in search_entries(requester):
            if (origin := self.origins.get(requester)) and (match := ORIGIN.match(entry)):
                entry = f"{origin.absolute().parent}{entry[match.end() :]}"
            if entry.startswith("/"):
                yield Path(entry, posixpath.basename(name))


class Bundler:
    def __init__(self, tree: Path, wheel: WheelFacts, finder: LibraryFinder) -> None:
        self._tree = tree
        self._wheel = wheel
        self._finder = finder
        self._copies: dict[tuple[str, str], Binary] = {}
        self.origins = finder.origins

    def bundle(self, name: str, requester: Binary) -> Binary | None:
        """The wheel's own copy of a library, or None if there is none to be found."""
        folder = self._folder_for(requester)
        if not (found := self._finder.find(name, requester)):
            return None
        candidate, elf = found
        member = f"{folder}/{_unique_name(name, candidate)}"
        copy = Binary(member, installed_location(member), elf)
        if (folder, copy.name) not in self._copies:
            (self._tree / folder).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(candidate, self._tree / member)
            (self._tree / member).chmod(0o755)
            self._copies[folder, copy.name] = copy
            self.origins[copy] = candidate
        return self._copies[folder, copy.name]

    def _folder_for(self, requester: Binary) -> str:
        """The way from bin/ to site-packages varies with the Python, so scripts get lib/."""
        libs = f"{self._wheel.name.project}.libs"
        if requester.location.startswith(f"{SITE_PACKAGES}/"):
            return libs
        return f"{self._wheel.dist_info.removesuffix('.dist-info')}.data/data/lib/{libs}"


def host_library_dirs() -> list[Path]:
    """LD_LIBRARY_PATH, then this machine's usual folders, for every architecture that it has."""
    chosen = [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    roots = [Path(root, lib) for root in ("/usr/local", "/usr", "/") for lib in ("lib64", "lib")]
    return chosen + [each for root in roots for each in (*sorted(root.glob("*-linux-*")), root)]


def toolchain_runtime_folders(context: Context | None, profile: Profile | None) -> list[Path]:
    """Where the profile's compilers keep libgomp, its like and zlib. This may download them."""
    # The toolchain for musl has LLVM's runtimes, which cannot stand in for those of GCC.
    if not (context and profile and profile.libc.kind == "glibc"):
        return []
    compilers = get_compilers(context, choose_compilers(profile))
    return [*compilers.runtime_folders(), *([compilers.prefix / "lib"] if compilers.prefix else ())]


def _unique_name(name: str, file: Path) -> str:
    """A process holds one library of each soname, so the name must follow from the contents."""
    stem, suffix, version = posixpath.basename(name).partition(".so")
    return f"{stem}-{file_digest(file)[:8]}{suffix}{version}"


def plan_edits(
    subject: Subject, tree: Path, bundler: Bundler, fixed_folders: Sequence[str]
) -> dict[Binary, Edit]:
    """Bundle what is lacking, and return the edits. The audit afterwards reports what is left."""
    edits: dict[Binary, Edit] = defaultdict(Edit)
    reach: dict[Binary, list[str]] = defaultdict(list)
    pending = deque(unmet_links(subject))
    while pending:
        link = pending.popleft()
        requester = link.requester
        if LIBPYTHON.fullmatch(link.name) and requester.elf.is_extension_module:
            edits[requester].removed.add(link.name)  # the interpreter has those symbols
            continue
        in_sibling = sibling_copy(subject, link)
        library = bundled_copy(subject, link) or (in_sibling[1] if in_sibling else None)
        if (
            not library
            and not LIBPYTHON.fullmatch(link.name)
            and not GPU_DRIVER.fullmatch(link.name)
        ):
            library = bundler.bundle(link.name, requester)
            if library and not edits[library].soname:
                edits[library].soname = library.name
                pending.extend(_needs_of_copy(subject, library))
        if library and _in_site_packages(library) == _in_site_packages(requester):
            reach[requester].append(origin_entry(requester.folder, library.folder))
            if library.name != link.name:
                edits[requester].renamed[link.name] = library.name

    for binary in (*subject.native, *bundler.origins):
        # A copy's own $ORIGIN entries described the place that it came from.
        own = [] if binary in bundler.origins else search_entries(binary)
        wanted = [*filter(ORIGIN.match, own), *reach[binary], *fixed_folders]
        _set_search_path(edits[binary], binary, list(dict.fromkeys(wanted)))
        _fit_to_target(edits[binary], binary, subject, tree / binary.path)
    return {binary: edit for binary, edit in edits.items() if edit != Edit()}


def _needs_of_copy(subject: Subject, library: Binary) -> list[Link]:
    links = (Link(library, name, None, ()) for name in library.elf.needed)
    return [
        link
        for link in links
        if not subject.target.has_library(link.name) and not subject.comes_from_elsewhere(link)
    ]


def _in_site_packages(binary: Binary) -> bool:
    return binary.location.startswith(f"{SITE_PACKAGES}/")


def _set_search_path(edit: Edit, binary: Binary, wanted: list[str]) -> None:
    elf = binary.elf
    if not elf.is_static and wanted != [*elf.rpath, *elf.runpath]:
        edit.search_path = wanted
        # Keep the kind where an entry survives: changing it would change what else is found.
        edit.inheritable = not any(map(ORIGIN.match, elf.runpath))


def _fit_to_target(edit: Edit, binary: Binary, subject: Subject, file: Path) -> None:
    elf, target = binary.elf, subject.target
    if elf.kind == "program" and elf.interpreter not in (None, target.interpreter):
        edit.interpreter = target.interpreter
    if elf.kind == "library" and wants_executable_stack(elf):
        edit.clear_stack = not may_execute_its_stack(file, elf)
    if target.libc == "musl" and "libc.so" in elf.needed:
        # musl answers to either name, but other tools know only Alpine's.
        edit.renamed["libc.so"] = f"libc.musl-{_ALPINE_ARCHES.get(elf.machine, elf.machine)}.so.1"
