"""The model of the facts that the agent brings back from one environment."""

from base64 import b64decode
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from buildkit.binary.elf import parse_elf
from buildkit.binary.elf_layout import DamagedElfError
from buildkit.binary.facts import ElfFacts


@dataclass(frozen=True)
class Owner:
    """The pip or conda package whose record lists a file."""

    installer: Literal["pip", "conda"]
    """`pip` stands for any tool that writes a RECORD, uv too."""
    name: str
    version: str
    record: str

    def __str__(self) -> str:
        return f"{self.installer}'s {self.name} {self.version}"


@dataclass(frozen=True)
class Install(Owner):
    """One installation of a package, and how its files differ from its record."""

    has_module: bool
    """False for a conda package that holds only the native library."""
    is_imported: bool
    """Its module is the one that Python finds first."""
    changed: tuple[str, ...]
    missing: tuple[str, ...]


@dataclass(frozen=True)
class Copy:
    """One copy of a package's native library."""

    path: str
    place: str
    sha256: str | None
    owner: Owner | None
    intact: bool
    """It has the hash that its owner recorded."""
    searched: bool
    chosen: bool
    """This is the one that the package would load."""
    reported_version: str | None
    failure: str | None

    @property
    def version(self) -> str | None:
        return self.reported_version or (self.owner.version if self.owner and self.intact else None)

    @property
    def ownership(self) -> str:
        if not self.owner:
            return "owned by nobody"
        return f"from {self.owner}" if self.intact else f"not the file that {self.owner} installed"

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "place": self.place,
            "version": self.version,
            "sha256": self.sha256,
            "owner": self.owner.installer if self.owner else None,
            "owning_package": self.owner.name if self.owner else None,
            "loads": self.chosen,
        }


@dataclass(frozen=True)
class Shadow:
    """A library that loads in place of the one that a package brings."""

    own: str
    winner: str
    reason: Literal["LD_PRELOAD", "LD_LIBRARY_PATH", "python", "import", "system"]
    users: tuple[str, ...]


@dataclass(frozen=True)
class Dependency:
    version: str | None
    """None if it is not installed."""
    is_required: bool
    """By the package itself, and not through an extra or another dependency."""


@dataclass(frozen=True)
class InstalledPackage:
    """What was found of one checklist's package. It may be absent."""

    name: str
    module: str
    folder: str | None
    installs: tuple[Install, ...]
    links: dict[str, tuple[tuple[str, str, str | None], ...]]
    """For each binary that gets opened: who needs what, and the file that the loader takes."""
    copies: tuple[Copy, ...] = ()
    shadows: tuple[Shadow, ...] = ()
    dependencies: dict[str, Dependency] = field(default_factory=dict)
    import_failure: str | None = None
    import_timed_out: bool = False
    import_place: str | None = None
    """The file in which the import failed, which may be a dependency's."""
    import_culprit: Owner | None = None
    sources: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_installed(self) -> bool:
        return bool(self.folder) or any(install.has_module for install in self.installs)

    @property
    def binaries(self) -> list[str]:
        """The binaries that get opened, and the libraries that the loader takes for them."""
        taken = (file for links in self.links.values() for _, _, file in links if file)
        return list(dict.fromkeys([*self.links, *taken]))

    @property
    def active(self) -> Install | None:
        """The install whose files are in place. Where several overlap, the last has won."""
        claimants = [each for each in self.installs if each.has_module]
        return min(
            claimants,
            key=lambda each: (not each.is_imported, len(each.changed) + len(each.missing)),
            default=None,
        )

    @property
    def version(self) -> str | None:
        """The active install's, or None if a folder earlier on sys.path hides that."""
        active = self.active
        return active.version if active and (active.is_imported or not self.folder) else None

    @property
    def chosen(self) -> Copy | None:
        return next((copy for copy in self.copies if copy.chosen), None)

    @property
    def load_failure(self) -> str | None:
        """The loader's refusal of the package's binaries, or their crash."""
        if self.chosen:
            return self.chosen.failure
        failure = self.import_failure or ""
        return failure if ".so" in failure or "crashed with" in failure else None

    @property
    def failure(self) -> str | None:
        return self.load_failure or self.import_failure

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "version": self.version,
            "folder": self.folder,
            "libraries": [copy.to_json() for copy in self.copies],
            "imports": self.is_installed and not (self.failure or self.import_timed_out),
            "dependencies": {name: each.version for name, each in self.dependencies.items()},
        }


@dataclass(frozen=True)
class Extract:
    """The parts of an ELF file that the loader reads, in base64, by offset."""

    size: int
    pieces: dict[int, str]

    @cached_property
    def facts(self) -> ElfFacts | DamagedElfError:
        pieces = {offset: b64decode(piece) for offset, piece in self.pieces.items()}

        def read_at(start: int, length: int) -> bytes:
            content = bytearray(length)
            for offset, piece in pieces.items():
                first, last = max(start, offset), min(start + length, offset + len(piece))
                if first < last:
                    content[first - start : last - start] = piece[first - offset : last - offset]
            return bytes(content)

        try:
            return parse_elf(read_at, self.size)
        except DamagedElfError as error:
            return error


@dataclass(frozen=True)
class Survey:
    """One Python, its machine and its packages."""

    python: str
    python_version: str
    arch: str
    glibc: str | None
    cpu_flags: tuple[str, ...]
    driver: str | None
    versions: dict[str, str]
    """Of the other packages that matter, such as dask."""
    packages: tuple[InstalledPackage, ...]
    unreadable: dict[str, str]
    extracts: dict[str, Extract] = field(repr=False)
    replaced: tuple[str, ...] = ()
    """Libraries that a node's running process has loaded, and that are no longer on disk."""

    @property
    def outline(self) -> str:
        """A key that is equal for environments that need to be judged only once."""
        return repr(replace(self, cpu_flags=tuple(sorted(self.cpu_flags))))

    def elf(self, path: str) -> ElfFacts | None:
        facts = self.extracts[path].facts
        return facts if isinstance(facts, ElfFacts) else None
