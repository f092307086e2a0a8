"""Make a glibc sysroot: from conda-forge, or from the user's root folder or bare glibc prefix."""

import re
import shutil
from pathlib import Path

from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import text_if_readable
from buildkit.core.versions import version_key
from buildkit.network import conda
from buildkit.target.profile import Arch, Profile
from buildkit.toolchain.libc import Sysroot, SysrootChoice, find_libc, identity_of

_CONDA_GLIBCS = ("2.17", "2.28", "2.34", "2.39")
_NEEDS_X86_64_V3 = "2.39"  # as conda-forge has built it
_LAYOUT_FORMAT = 2
_LIBRARY_LINKS = {"lib": "lib64", "usr/lib64": "../lib64", "usr/lib": "lib64"}
_KERNEL_HEADERS = ("linux", "asm", "asm-generic", "drm", "misc", "mtd", "rdma", "sound", "video")


def choose(profile: Profile) -> SysrootChoice:
    """Choose the profile's sysroot, else its SDK, else conda-forge's newest that is not too new."""
    libc, arch = profile.libc, profile.arch
    if libc.sysroot:
        return SysrootChoice(_glibc_in(libc.sysroot, arch), libc.sysroot, arch=arch)
    installed, absent = sdk_version(profile), ""
    if installed == libc.version:
        return SysrootChoice(libc.version, libc.sdk, arch=arch)
    if libc.sdk:
        absent = f"{libc.sdk} {f'holds glibc {installed}' if installed else 'is not installed'}. "
    newest = min(libc.version, libc.build_version or libc.version, key=version_key)
    usable = [each for each in _CONDA_GLIBCS if version_key(each) <= version_key(newest)]
    if not usable:
        raise InputError(
            f"No ready-made sysroot is as old as glibc {newest}.",
            "Copy one from the target, and name it as 'sysroot' under [libc].",
        )
    glibc = usable[-1]
    if glibc == newest and not absent:
        return SysrootChoice(glibc, None, arch=arch)
    remark = f"Using conda-forge's glibc {glibc}, no newer than the target's {libc.version}."
    return SysrootChoice(glibc, None, absent + remark, arch=arch)


def get(context: Context, choice: SysrootChoice) -> Sysroot:
    """Return the chosen glibc as a sysroot, and fetch or assemble it on first use."""
    folder, arch = choice.folder, choice.arch
    if folder is None:
        root = _conda_sysroot(context, choice.version, arch)
        identity = fingerprint(cache.inputs_of(root.parents[1]))
    elif (folder / "usr/include").is_dir():
        root, identity = folder, identity_of(folder / "usr/include", _libdir_in(folder, arch))
    else:
        identity = identity_of(folder / "include", _libdir_in(folder, arch))
        root = _wrap_bare_prefix(context, folder, identity, arch)
    return Sysroot(root, _libdir_in(root, arch), choice.version, identity)


def newest_for_cpu(profile: Profile) -> str:
    """Return conda-forge's newest glibc that runs on the target's CPU.

    It is never older than the one that the profile's wheels are compiled against.
    """
    is_old = profile.arch == "x86_64" and profile.cpu not in ("x86-64-v3", "x86-64-v4")
    usable = [each for each in _CONDA_GLIBCS if not (is_old and each == _NEEDS_X86_64_V3)]
    return max(usable[-1], profile.libc.build_version or "0", key=version_key)


def sdk_version(profile: Profile) -> str | None:
    """Return the version of the glibc in the profile's SDK, if that is installed."""
    sdk = profile.libc.sdk
    return _glibc_in(sdk, profile.arch) if sdk and sdk.is_dir() else None


def as_locked(choice: SysrootChoice, profile: Profile, locked: str) -> SysrootChoice:
    """Return the choice of conda-forge's glibc that a lock file names, even if a better exists."""
    version = locked.removeprefix("glibc ")
    if profile.libc.sysroot or version == choice.version or version not in _CONDA_GLIBCS:
        return choice
    remark = f"Using conda-forge's glibc {version}, as the lock file says."
    return SysrootChoice(version, None, remark, arch=choice.arch)


def kernel_headers(context: Context, arch: Arch) -> Path:
    """Return a folder that has Linux's headers, from one of conda-forge's sysroots."""
    return _conda_sysroot(context, _CONDA_GLIBCS[1], arch) / "usr/include"


def add_kernel_headers(kernel: Path, headers: Path) -> None:
    """Copy those of Linux's header folders that `headers` lacks."""
    for name in _KERNEL_HEADERS:
        if (kernel / name).is_dir() and not (headers / name).exists():
            shutil.copytree(kernel / name, headers / name)


def _conda_sysroot(context: Context, glibc: str, arch: Arch) -> Path:
    name, spec = conda.name_for(f"glibc-{glibc}", arch), f"sysroot_{conda.platform(arch)}={glibc}"
    return conda.environment(context, name, [spec], glibc=glibc) / conda.triple(arch) / "sysroot"


def _libdir_in(root: Path, arch: Arch) -> Path:
    return find_libc(root, "glibc", arch).parent


def _glibc_in(folder: Path, arch: Arch) -> str:
    """Return the version of the glibc in a folder. Fail if it lacks the library or the headers."""
    _libdir_in(folder, arch)
    for header in (folder / "usr/include/features.h", folder / "include/features.h"):
        if minor := re.search(r"#\s*define\s+__GLIBC_MINOR__\s+(\d+)", text_if_readable(header)):
            return f"2.{minor[1]}"
    raise InputError(
        f"The sysroot {folder} has no glibc headers (usr/include or include).",
        "Add the target's libc development package to it.",
    )


def _wrap_bare_prefix(context: Context, prefix: Path, identity: str, arch: Arch) -> Path:
    """Make a sysroot of what glibc's `make install` leaves: include/ and lib/, and no more."""
    libdir, kernel = _libdir_in(prefix, arch), kernel_headers(context, arch)

    def fill(root: Path) -> None:
        headers = root / "usr/include"
        shutil.copytree(prefix / "include", headers, ignore_dangling_symlinks=True)
        add_kernel_headers(kernel, headers)
        _add_forgotten_headers(headers)
        (root / "lib64").mkdir()
        for library in libdir.iterdir():
            if library.is_file():
                _copy_library(library, root / "lib64" / library.name)
        for link, destination in _LIBRARY_LINKS.items():
            (root / link).symlink_to(destination)

    return context.cached("toolchains", f"sysroot-{fingerprint(identity, _LAYOUT_FORMAT)}", fill)


def _add_forgotten_headers(headers: Path) -> None:
    """Create empty headers for those that are included but were never installed.

    Forks of glibc have such includes, as Occlum's elf.h does.
    """
    for header in list(headers.rglob("*.h")):
        for name in re.findall(r'(?m)^#include "([\w-]+\.h)"', header.read_text("latin-1")):
            if not ((header.parent / name).exists() or (headers / name).exists()):
                (header.parent / name).touch()


def _copy_library(source: Path, destination: Path) -> None:
    """Copy a library. In a linker script, point the paths at the sysroot's /lib64."""
    content = source.read_bytes()
    if content.startswith(b"/* GNU ld script"):
        # These scripts name their members by the path that glibc was configured with.
        content = re.sub(rb"(?<=[(\s])/(?!\*)[^()]*?/(?=[^/()\s]+[\s)])", b"/lib64/", content)
    destination.write_bytes(content)
    shutil.copymode(source, destination)
