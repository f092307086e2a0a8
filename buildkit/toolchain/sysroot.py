"""The target's libc, laid out as the sysroot that compilers and the sandbox expect."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import conda, entries
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.target.host import host_arch
from buildkit.target.profile import Profile, version_key

CONDA_TRIPLE = "x86_64-conda-linux-gnu"
_CONDA_GLIBCS = ("2.17", "2.28", "2.34", "2.39")
_LIBRARY_FOLDERS = (
    "lib64",
    "lib/x86_64-linux-gnu",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib64",
    "lib",
    "usr/lib",
)
_KERNEL_HEADERS = ("linux", "asm", "asm-generic", "drm", "misc", "mtd", "rdma", "sound", "video")


@dataclass(frozen=True)
class SysrootChoice:
    """Which libc serves a profile: a folder of the user's, or else conda-forge's."""

    glibc: str
    folder: Path | None
    remark: str = ""
    """What the user should know when this is not the target's own libc."""


@dataclass(frozen=True)
class Sysroot:
    root: Path
    libdir: Path
    """Holds libc.so.6 and its companions."""
    glibc: str
    identity: str
    """Changes with its files, and not with its place."""


def choose_sysroot(profile: Profile) -> SysrootChoice:
    """Decide without downloading anything."""
    libc = profile.libc
    if (profile.arch, libc.kind, host_arch()) != ("x86_64", "glibc", "x86_64"):
        raise InputError(
            f"Profile '{profile.name}' is for {libc.kind} on {profile.arch}; buildkit builds and "
            "runs only for glibc on x86_64, on such a machine.",
            "Choose another profile. This one still works with 'buildkit audit'.",
        )
    if libc.sysroot:
        return SysrootChoice(_glibc_in(libc.sysroot), libc.sysroot)
    absent = ""
    if libc.sdk:
        if not libc.sdk.is_dir():
            absent = f"{libc.sdk} is not installed. "
        elif (found := _glibc_in(libc.sdk)) == libc.version:
            return SysrootChoice(found, libc.sdk)
        else:
            absent = f"{libc.sdk} holds glibc {found}. "
    usable = [each for each in _CONDA_GLIBCS if version_key(each) <= version_key(libc.version)]
    if not usable:
        raise InputError(
            f"No ready-made sysroot is as old as glibc {libc.version}.",
            "Copy one from the target, and name it as 'sysroot' under [libc].",
        )
    glibc = usable[-1]
    if glibc == libc.version and not absent:
        return SysrootChoice(glibc, None)
    remark = f"Using conda-forge's glibc {glibc}, no newer than the target's {libc.version}."
    return SysrootChoice(glibc, None, absent + remark)


def get_sysroot(context: Context, choice: SysrootChoice) -> Sysroot:
    if choice.folder is None:
        root = _conda_sysroot(context, choice.glibc)
        identity = fingerprint(entries.inputs_of(root.parents[1]))
    elif (choice.folder / "usr/include").is_dir():
        root, identity = choice.folder, _identity(choice.folder / "usr/include", choice.folder)
    else:
        identity = _identity(choice.folder / "include", choice.folder)
        root = _wrap_bare_prefix(context, choice.folder, identity)
    return Sysroot(root, _libdir_in(root), choice.glibc, identity)


def _identity(headers: Path, root: Path) -> str:
    """Sizes and times, since a copy of a whole machine is too large to read on every run."""
    files = sorted([*headers.rglob("*"), *_libdir_in(root).iterdir()])
    statuses = ((file.name, file.lstat()) for file in files if not file.is_dir())
    return fingerprint([(name, each.st_size, each.st_mtime_ns) for name, each in statuses])


def _conda_sysroot(context: Context, glibc: str) -> Path:
    prefix = conda.environment(
        context, f"glibc-{glibc}", [f"sysroot_linux-64={glibc}"], glibc=glibc
    )
    return prefix / CONDA_TRIPLE / "sysroot"


def _libdir_in(root: Path) -> Path:
    for name in _LIBRARY_FOLDERS:
        if (root / name / "libc.so.6").exists():
            return root / name
    raise InputError(
        f"The sysroot {root} has no libc.so.6 in lib64, lib or usr/lib.",
        "Point 'sysroot' under [libc] at a copy of the target's root, or at a glibc prefix.",
    )


def _glibc_in(folder: Path) -> str:
    if not folder.is_dir():
        raise InputError(
            f"The sysroot {folder} does not exist.",
            "Correct 'sysroot' under [libc], or remove it to use a ready-made one.",
        )
    _libdir_in(folder)
    for header in (folder / "usr/include/features.h", folder / "include/features.h"):
        text = header.read_text(errors="replace") if header.is_file() else ""
        if minor := re.search(r"#\s*define\s+__GLIBC_MINOR__\s+(\d+)", text):
            return f"2.{minor[1]}"
    raise InputError(
        f"The sysroot {folder} has no glibc headers (usr/include or include).",
        "Add the target's libc development package to it.",
    )


def _wrap_bare_prefix(context: Context, prefix: Path, identity: str) -> Path:
    """Make a sysroot of what glibc's `make install` leaves: include/ and lib/, and no more."""
    libdir = _libdir_in(prefix)
    kernel = _conda_sysroot(context, _CONDA_GLIBCS[1]) / "usr/include"

    def fill(root: Path) -> None:
        headers = root / "usr/include"
        shutil.copytree(prefix / "include", headers, ignore_dangling_symlinks=True)
        for name in _KERNEL_HEADERS:
            if (kernel / name).is_dir() and not (headers / name).exists():
                shutil.copytree(kernel / name, headers / name)
        (root / "lib64").mkdir()
        for library in libdir.iterdir():
            if library.is_file():
                _copy_library(library, root / "lib64" / library.name)
        for link, destination in (
            ("lib", "lib64"),
            ("usr/lib64", "../lib64"),
            ("usr/lib", "lib64"),
        ):
            (root / link).symlink_to(destination)

    return context.cached("toolchains", f"sysroot-{identity}", fill)


def _copy_library(source: Path, destination: Path) -> None:
    content = source.read_bytes()
    if content.startswith(b"/* GNU ld script"):
        # These scripts name their members by the path that glibc was configured with.
        content = re.sub(rb"(?<=[(\s])/(?!\*)[^()]*?/(?=[^/()\s]+[\s)])", b"/lib64/", content)
    destination.write_bytes(content)
    shutil.copymode(source, destination)
