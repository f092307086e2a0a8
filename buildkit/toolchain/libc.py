"""What sysroots of glibc and of musl have in common."""

from dataclasses import dataclass
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.core.context import fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import follow_inside
from buildkit.target.platforms import LibcKind
from buildkit.target.profile import Arch


@dataclass(frozen=True)
class SysrootChoice:
    """Which libc serves a profile: a folder of the user's, or else one that buildkit gets."""

    version: str
    folder: Path | None
    remark: str = ""
    """What the user should know when this is not the target's own libc."""
    kind: LibcKind = "glibc"
    arch: Arch = "x86_64"
    headers: Path | None = None
    """Set for an installed toolchain. `folder` then holds its libraries alone."""

    @property
    def glibc(self) -> str:
        return self.version if self.kind == "glibc" else ""

    @property
    def name(self) -> str:
        return f"{self.kind} {self.version}"

    def __str__(self) -> str:
        ready_made = "conda-forge" if self.kind == "glibc" else "source"
        return f"{self.name} from {self.folder or ready_made}"


@dataclass(frozen=True)
class Sysroot:
    root: Path
    libdir: Path
    """Holds libc and its companions."""
    version: str
    identity: str
    """Changes with its files, and not with its place."""


def library_folders(arch: Arch) -> tuple[str, ...]:
    multiarch = f"{arch}-linux-gnu"
    return ("lib64", f"lib/{multiarch}", f"usr/lib/{multiarch}", "usr/lib64", "lib", "usr/lib")


def find_libc(root: Path, kind: LibcKind, arch: Arch) -> Path:
    """The libc in a user's sysroot. One for another CPU, or of the other kind, is named as such."""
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
                if real.is_file() and (machine := facts_of(real).machine):
                    found.setdefault(("glibc" if name == "libc.so.6" else "musl", machine), file)
    if (kind, arch) in found:
        return found[kind, arch]
    if found:
        raise InputError(
            "The sysroot {} holds {} for {}, and the profile is for {} on {}.".format(
                root, *next(iter(found)), kind, arch
            ),
            "Name a copy of the target's root as 'sysroot', or correct 'arch' and 'kind'.",
        )
    raise InputError(
        f"The sysroot {root} has no {'libc.so.6' if kind == 'glibc' else 'musl'} in lib64, lib "
        "or usr/lib.",
        f"Point 'sysroot' under [libc] at a copy of the target's root, or at a {kind} prefix.",
    )


def identity_of(headers: Path, libdir: Path) -> str:
    """Sizes and times, since a copy of a whole machine is too large to read on every run."""
    files = sorted([*headers.rglob("*"), *libdir.iterdir()])
    statuses = ((file.name, file.lstat()) for file in files if not file.is_dir())
    return fingerprint([(name, each.st_size, each.st_mtime_ns) for name, each in statuses])
