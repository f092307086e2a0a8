"""Finding the libraries that a wheel lacks, and copying them into it."""

import os
import posixpath
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from buildkit.audit.dependencies import COMPILER_RUNTIME
from buildkit.audit.rules.versions import has_version
from buildkit.audit.targets import GLIBC_OWN_NAME, Target
from buildkit.binary import Binary, DamagedElfError, ElfFacts, read_elf
from buildkit.binary.loader import ORIGIN, search_entries
from buildkit.binary.wheel import SITE_PACKAGES, WheelFacts, installed_location
from buildkit.core.context import Context
from buildkit.core.files import file_digest
from buildkit.targets.profile import Profile
from buildkit.toolchain.compilers import choose_compilers, get_compilers

_ZLIB = "libz.so.1"  # the libgfortran in NumPy's and SciPy's wheels needs it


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
