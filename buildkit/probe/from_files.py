"""Describe a root file system or a saved image as a profile, from its files. Nothing is run."""

import posixpath
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from buildkit.audit.target import GLIBC_OWN_NAME
from buildkit.binary.elf import parse_elf
from buildkit.binary.elf_layout import DamagedElfError
from buildkit.binary.facts import ElfFacts
from buildkit.binary.loader import MUSL_OWN_NAME
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import decode_text
from buildkit.core.versions import newest_version, version_key
from buildkit.probe.image import Folder, Root, open_image
from buildkit.target.platforms import LibcKind, standard_loader, tag_policy
from buildkit.target.profile import Arch, Profile

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MUSL_FOLDERS = "/lib:/usr/local/lib:/usr/lib"
_GLIBC_FOLDERS = ("/lib/{}-linux-gnu", "/usr/lib/{}-linux-gnu", "/lib64", "/usr/lib64", "/lib")
_RELEASE: dict[LibcKind, re.Pattern[bytes]] = {
    "glibc": re.compile(rb"GNU C Library[^\0\n]* version (2\.\d+)"),
    "musl": re.compile(rb"(?<![\d.])(1\.[0-2]\.\d\d?)(?:[-_][\w-]+)?\0"),
}
_RUNTIMES = {"libstdc++.so.6": ("GLIBCXX", "CXXABI"), "libgcc_s.so.1": ("GCC",)}
_PYTHON_NAME = re.compile(r"python(3\.\d+)(t?)")
_CACHE_MAGIC, _CACHE_HEADER = b"glibc-ld.so.cache1.1", struct.Struct("<20xI24x")
_CACHE_ENTRY = struct.Struct("<4xII4xQ")


def probe_root(
    folder: Path | str, python: str | None = None, *, context: Context | None = None
) -> Profile:
    """Return the profile of a root file system. `python` is a name or a path within it."""
    if not (top := Path(folder)).is_dir():
        fix = "For a saved image, use --image." if top.exists() else "Check the path."
        raise InputError(f"{top} is not a folder.", fix)
    return _describe(context or Context(), top, Folder(top), {}, python)


def probe_image(
    file: Path | str, python: str | None = None, *, context: Context | None = None
) -> Profile:
    """Return the profile of a saved image, with the PATH and LD_LIBRARY_PATH that it sets."""
    with open_image(context := context or Context(), Path(file)) as (root, environment):
        return _describe(context, Path(file), root, environment, python)


@dataclass(frozen=True)
class _System:
    """One libc and processor of a root file system, which may have several."""

    root: Root
    libc: LibcKind
    arch: str
    library_path: str

    def library(self, soname: str) -> str | None:
        """Return the file that this libc's loader would take for a soname."""
        files = [f"{each}/{soname}" for each in re.split("[:;]", self.library_path) if each]
        if self.libc == "musl":
            listed = decode_text(self.root.read(f"/etc/ld-musl-{self.arch}.path")) or _MUSL_FOLDERS
            files += [f"{each}/{soname}" for each in re.split("[:\n]", listed) if each]
        else:
            files += _in_loader_cache(self.root, soname)
            files += [f"{each.format(self.arch)}/{soname}" for each in _GLIBC_FOLDERS]
            files += [f"/usr/lib/{soname}"]
        return next(filter(self.can_load, files), None)

    def can_load(self, file: str) -> bool:
        elf = _facts(self.root, file)
        return elf.machine == self.arch and elf.libc in (None, self.libc)

    def version(self) -> str | None:
        file = self.library("libc.so.6") if self.libc == "glibc" else self.loader
        found = _RELEASE[self.libc].search(self.root.read(file or ""))
        return found[1].decode() if found else None

    @property
    def loader(self) -> str:
        return standard_loader(self.libc, self.arch) or ""


def _describe(
    context: Context, path: Path, root: Root, environment: Mapping[str, str], python: str | None
) -> Profile:
    folders = environment.get("PATH", USUAL_PATH).split(":")
    program = _find_python(path, root, folders, python)
    system = _find_system(path, root, [program or "", "/bin/sh"], environment)
    if not (version := system.version()):
        raise UnavailableError(
            f"The {system.libc} in {path} does not state its version.",
            "Write the profile by hand; 'buildkit profiles NAME' shows its keys.",
        )
    fields: dict[str, Any] = {
        "format": 1,
        "description": f"Probed from {path.resolve().name}".encode(errors="replace").decode(),
        "arch": system.arch,
        "libc": {"kind": system.libc, "version": version},
    }
    if program and (release := _python_version(context, root, program)):
        fields["python"] = {"version": release}
    fields["runtime"] = _runtime(system, version, program)
    return Profile.model_validate(fields)


def _find_python(path: Path, root: Root, folders: Sequence[str], named: str | None) -> str | None:
    names = [named] if named else ["python3", "python"]
    places = (posixpath.join("/", folder, name) for name in names for folder in (*folders, "/"))
    if not (program := next(filter(None, map(root.find, places)), None)) and named:
        raise InputError(
            f"{path} has no {named}.", "Name a path within it, such as /usr/bin/python3."
        )
    return program


def _python_version(context: Context, root: Root, program: str) -> str | None:
    """Return a Python's version, from its name, its pyvenv.cfg, or the names in its binary."""
    folder, name = posixpath.split(program)
    venv = re.search(rb"(?m)^version\w* *= *(3\.\d+)", root.read(f"{folder}/../pyvenv.cfg"))
    own = decode_text(root.read(program)) if _facts(root, program).machine else ""
    texts = (name, f"python{venv[1].decode()}" if venv else "", own)
    if not (found := next(filter(None, map(_PYTHON_NAME.search, texts)), None)):
        context.warn(f"Only running {program} could tell its version. Name another with --python.")
        return None
    if found[2]:
        context.warn(f"{program} is free-threaded. Build with --python {found[1]}t.")
    return _patch_release(root, program, found[1], found[2]) or found[1]


def _patch_release(root: Root, program: str, version: str, abi_flags: str) -> str | None:
    """Return a release such as 3.11.2, from the first of the Python's files that names just one."""
    prefix, name = f"{posixpath.dirname(program)}/..", f"python{version}{abi_flags}"
    libraries = (f"{prefix}/{each}/lib{name}.so.1.0" for each in ("lib64", "lib"))
    header = f"{prefix}/include/{name}/patchlevel.h"
    release = rb'(?m)(?<![\d.])(%b\.\d+)(?:["\0]|$)' % re.escape(version).encode()
    for file in (f"{prefix}/pyvenv.cfg", header, program, *libraries):
        if len(found := set(re.findall(release, root.read(file)))) == 1:
            return str(found.pop().decode())
    return None


def _find_system(
    path: Path, root: Root, programs: Sequence[str], environment: Mapping[str, str]
) -> _System:
    """Return the libc that runs the `programs`. Either can be installed beside the other."""
    search = environment.get("LD_LIBRARY_PATH", "")
    known = [_System(root, c, arch, search) for c in get_args(LibcKind) for arch in get_args(Arch)]
    installed = [each for each in known if root.find(each.loader)]
    for elf in (_facts(root, each) for each in programs):
        if elf.machine and elf.machine not in get_args(Arch):
            raise UnavailableError(
                f"{path} is for {elf.machine}, which is not supported.",
                "buildkit knows x86_64 and aarch64.",
            )
        for system in (it for it in installed if (it.libc, it.arch) == (elf.libc, elf.machine)):
            return system
    if not installed:
        raise InputError(
            f"{path} has neither glibc nor musl in the usual place.",
            "Name a saved image, or the top of a root file system, which holds lib/ or lib64/.",
        )
    return installed[0]


def _runtime(system: _System, version: str, python: str | None) -> dict[str, Any]:
    """Return the profile's [runtime]. It lists only libraries that the audit has a policy for."""
    allowed = tag_policy(system.libc, system.arch, version_key(version)).libraries
    libcs_own = MUSL_OWN_NAME if system.libc == "musl" else GLIBC_OWN_NAME
    allowed = frozenset(each for each in allowed if not libcs_own.fullmatch(each))
    found = {name: file for name in {*allowed, *_RUNTIMES} if (file := system.library(name))}
    runtime: dict[str, Any] = {"baseline": "manylinux" if found.keys() >= allowed else "libc"}
    if listed := sorted(found.keys() - (allowed if found.keys() >= allowed else set())):
        runtime["libraries"] = listed
    for name in (each for each in _RUNTIMES if each in found):
        # A binary's RUNPATH decides whether it gets the system's copy or, as in conda, Python's.
        own = [f"{posixpath.dirname(python)}/../lib/{name}"] if python else []
        copies = [
            _facts(system.root, each) for each in (found[name], *filter(system.can_load, own))
        ]
        for family in _RUNTIMES[name]:
            stated = (newest_version(family, each.versions_defined) for each in copies)
            if newest := list(filter(None, stated)):
                runtime[family.lower()] = min(newest, key=version_key)
    return runtime


def _facts(root: Root, file: str) -> ElfFacts:
    """Return a file's ELF facts, which are empty if it is missing or is no binary."""
    content = root.read(file)
    with suppress(DamagedElfError):
        return parse_elf(lambda start, length: content[start : start + length], len(content))
    return ElfFacts(machine="", kind="data")


def _in_loader_cache(root: Root, soname: str) -> Iterator[str]:
    """Yield the paths that ld.so.cache has for a soname. The loader never reads ld.so.conf."""
    table = b"".join(root.read("/etc/ld.so.cache").partition(_CACHE_MAGIC)[1:])
    with suppress(struct.error):
        (count,) = _CACHE_HEADER.unpack_from(table)
        rows = table[_CACHE_HEADER.size :][: count * _CACHE_ENTRY.size]
        for name, file, for_some_cpus in _CACHE_ENTRY.iter_unpack(rows):
            if table.startswith(f"{soname}\0".encode(), name) and not for_some_cpus:
                yield decode_text(table[file : table.find(b"\0", file)])
