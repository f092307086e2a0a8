"""Finding the libraries that a wheel lacks, and copying them into it."""

import os
import posixpath
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from buildkit.audit.subject import fits
from buildkit.audit.targets import GLIBC_OWN_NAME, Target
from buildkit.binary import Binary, DamagedElfError, read_elf
from buildkit.binary.loader import ORIGIN, search_entries
from buildkit.binary.wheel import SITE_PACKAGES, WheelFacts, installed_location
from buildkit.core.files import file_digest


class Bundler:
    def __init__(
        self, tree: Path, wheel: WheelFacts, target: Target, library_dirs: Sequence[Path]
    ) -> None:
        self._tree = tree
        self._wheel = wheel
        self._target = target
        self._library_dirs = library_dirs
        self._copies: dict[tuple[str, str], Binary] = {}
        self.origins: dict[Binary, Path] = {}
        """Where each copy came from."""

    def bundle(self, name: str, requester: Binary) -> Binary | None:
        """The wheel's own copy of a library, or None if there is none to be found."""
        if GLIBC_OWN_NAME.fullmatch(posixpath.basename(name)):
            return None  # a part of libc works only with the rest of that very libc
        folder = self._folder_for(requester)
        for candidate in self._candidates(name, requester):
            # A file may be a linker script, or be for another processor.
            with suppress(DamagedElfError, OSError):
                if not candidate.is_file():
                    continue
                elf = read_elf(candidate)
                member = f"{folder}/{_unique_name(name, candidate)}"
                copy = Binary(member, installed_location(member), elf)
                if elf.kind == "library" and fits(copy, self._target):
                    break
        else:
            return None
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

    def _candidates(self, name: str, requester: Binary) -> Iterator[Path]:
        yield from (folder / posixpath.basename(name) for folder in self._library_dirs)
        if name.startswith("/"):
            yield Path(name)
        for entry in search_entries(requester):
            if (origin := self.origins.get(requester)) and (match := ORIGIN.match(entry)):
                entry = f"{origin.absolute().parent}{entry[match.end() :]}"
            if entry.startswith("/"):
                yield Path(entry, posixpath.basename(name))


def host_library_dirs() -> list[Path]:
    """LD_LIBRARY_PATH, then this machine's usual folders, for every architecture that it has."""
    chosen = [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    roots = [Path(root, lib) for root in ("/usr/local", "/usr", "/") for lib in ("lib64", "lib")]
    return chosen + [each for root in roots for each in (*sorted(root.glob("*-linux-*")), root)]


def _unique_name(name: str, file: Path) -> str:
    """A process holds one library of each soname, so the name must follow from the contents."""
    stem, suffix, version = posixpath.basename(name).partition(".so")
    return f"{stem}-{file_digest(file)[:8]}{suffix}{version}"
