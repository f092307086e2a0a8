"""Describe a sysroot of glibc or musl, and find the libc in one that the user supplies."""

from dataclasses import dataclass
from pathlib import Path

from buildkit.binary.elf import read_elf_tables
from buildkit.core.context import fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import follow_inside
from buildkit.target.platforms import LibcKind
from buildkit.target.profile import Arch


@dataclass(frozen=True)
class SysrootChoice:
    """The libc that a profile will use: a folder of the user's, or one that buildkit gets."""

    version: str
    folder: Path | None
    remark: str = ""
    """What the user should know when this is not the target's own libc."""
    kind: LibcKind = "glibc"
    arch: Arch = "x86_64"
    headers: Path | None = None
    """Set for an installed toolchain. `folder` then holds its libraries alone."""

    @property
    def name(self) -> str:
        return f"{self.kind} {self.version}"

    def __str__(self) -> str:
        ready_made = "conda-forge" if self.kind == "glibc" else "source"
        return f"{self.name} from {self.folder or ready_made}"


@dataclass(frozen=True)
class Sysroot:
    """A folder with a libc's headers and libraries, as the compilers' --sysroot expects it."""

    root: Path
    libdir: Path
    """Holds libc and its companions."""
    version: str
    identity: str
    """Changes with its files, and not with its place."""


def library_folders(arch: Arch) -> tuple[str, ...]:
    """Return the folders, below a system's root, in which distributions keep libraries."""
    multiarch = f"{arch}-linux-gnu"
    return ("lib64", f"lib/{multiarch}", f"usr/lib/{multiarch}", "usr/lib64", "lib", "usr/lib")


def find_libc(root: Path, kind: LibcKind, arch: Arch) -> Path:
    """Return the libc in a user's sysroot. Fail if it is for another CPU or of the other kind."""
    if not root.is_dir():
        raise InputError(
            f"The sysroot {root} does not exist.",
            "Correct 'sysroot' under [libc], or remove it to use a ready-made one.",
        )
    found: dict[tuple[str, str], Path] = {}
    for folder in dict.fromkeys((*library_folders(arch), "lib/*-linux-*", "usr/lib/*-linux-*")):
        for name in ("libc.so.6", "libc.so", "ld-musl-*.so.1"):
            for file in sorted(root.glob(f"{folder}/{name}")):
                real = follow_inside(root, file)  # glibc's libc.so is a script, with no machine
                if real.is_file() and (machine := read_elf_tables(real).machine):
                    found.setdefault(("glibc" if name == "libc.so.6" else "musl", machine), file)
    if (kind, arch) in found:
        return found[kind, arch]
    if found:
        its_kind, its_arch = next(iter(found))
        raise InputError(
            f"The sysroot {root} holds {its_kind} for {its_arch}, and the profile is for {kind} "
            f"on {arch}.",
            "Name a copy of the target's root as 'sysroot', or correct 'arch' and 'kind'.",
        )
    raise InputError(
        f"The sysroot {root} has no {'libc.so.6' if kind == 'glibc' else 'musl'} in lib64, lib "
        "or usr/lib.",
        f"Point 'sysroot' under [libc] at a copy of the target's root, or at a {kind} prefix.",
    )


def identity_of(headers: Path, libdir: Path) -> str:
    """Return a digest of the files' sizes and times. A whole system is too large to read."""
    files = sorted([*headers.rglob("*"), *libdir.iterdir()])
    statuses = ((file.name, file.lstat()) for file in files if not file.is_dir())
    return fingerprint([(name, each.st_size, each.st_mtime_ns) for name, each in statuses])
