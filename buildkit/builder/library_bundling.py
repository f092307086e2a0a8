"""Make conda-forge's libraries work once they are bundled into a wheel.

As installed, they seek their certificates, settings, plugins and data in the cache. The copies that
are bundled name the target's folders in its place. Plugins and data that no target has in a fitting
version go into the wheel, with a tiny library that tells their owner where they are.
"""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from buildkit.audit.findings import library_table
from buildkit.audit.rules.versions import has_version
from buildkit.audit.run import load_target
from buildkit.audit.target import GLIBC_OWN_NAME, Target, target_library
from buildkit.binary.elf import read_elf_tables
from buildkit.binary.read import wheel_binaries
from buildkit.binary.wheel import WheelName
from buildkit.builder.drivers import Job
from buildkit.builder.env.libraries import installed_libraries, shared_libraries
from buildkit.core.context import fingerprint
from buildkit.core.files import data_folder
from buildkit.core.process import find_patchelf
from buildkit.recipe.libraries import Library
from buildkit.repair.wheel import pack, unpack

# Where a system keeps what conda keeps in these folders of a prefix. The rest is under /usr.
_USUAL_PATHS = {"etc": "/etc", "var": "/var", "run": "/run"}
_NEVER_BUNDLED = {"libGL.so.1", "libatomic.so.1"}  # a driver's front, and one with shared locks


@dataclass(frozen=True)
class Staged:
    """A raw wheel with the plugins and data of its libraries, and those libraries to bundle."""

    wheel: Path
    folders: tuple[Path, ...] = ()
    """To search for libraries, before the build's own folders."""
    origins: Mapping[Path, Path | None] = field(default_factory=dict)
    """The installed file that each library in `folders` is a copy of. None for buildkit's own."""
    replaced: frozenset[str] = frozenset()
    """Libraries that the target has, but maybe in too old a release, so they are bundled too."""

    def origins_of(self, bundled: Mapping[str, Path]) -> dict[str, Path]:
        """Return the installed file behind each library that the repair has bundled."""
        found = {copy: self.origins.get(file, file) for copy, file in bundled.items()}
        return {copy: origin for copy, origin in found.items() if origin}


def stage_libraries(job: Job, wheel: Path) -> Staged:
    """Prepare the libraries from conda-forge that a raw wheel needs, for the repair to bundle."""
    if not (prefix := job.environment.libraries):
        return Staged(wheel)
    target, available = load_target(job.plan.profile), shared_libraries(prefix)
    available = {name: file for name, file in available.items() if name not in job.plan.provided}
    binaries, libraries = wheel_binaries(wheel), installed_libraries(prefix)
    folder = job.workspace.empty("staged-libraries")

    def closure_of(sonames: Iterable[str]) -> dict[str, Path]:
        return _to_bundle(sonames, available, target)

    needed = [name for elf in binaries.values() for name in elf.needed]
    paths = _USUAL_PATHS | {key: it for each in libraries for key, it in each.paths.items()}
    owners = [each for each in libraries if each.bundle and _is_among(each, closure_of(needed))]
    name, renamed = WheelName.of(wheel), {}
    if owners and not job.plan.as_library:
        unpack(wheel, tree := job.workspace.empty("staged-wheel"))
        for library in owners:
            users = [it for it in binaries if _is_among(library, closure_of(binaries[it].needed))]
            [owner, *_] = (
                it for key, it in closure_of(needed).items() if _is_among(library, [key])
            )
            for variable, pattern in library.bundle.items():
                for file in filter(Path.is_file, prefix.glob(pattern)):
                    copy = tree / f"{name.project}.libs" / file.relative_to(prefix)
                    _copy_for_target(file, copy, prefix, paths)
                    needed += read_elf_tables(file).needed
                private = _private_name(variable, name.project, owner)
                renamed[owner] = variable, private
                finder = _compile_finder(job, variable, private, pattern, folder)
                for user in users:
                    command = [find_patchelf(), "--add-needed", finder.name, tree / user]
                    job.runner.run("Bundling", command)
        [dist_info] = tree.glob("*.dist-info")
        pack(tree, dist_info.name, name, wheel := folder / wheel.name)

    origins: dict[Path, Path | None] = dict.fromkeys(folder.glob("*.so"))
    bundled = closure_of(needed)
    for soname, file in bundled.items():
        # A compiler's runtime is left to the repair, which prefers the toolchain's own.
        is_ordinary = file.parent == prefix / "lib" and not target.has_library(soname)
        if not is_ordinary or file in renamed or bytes(prefix) in file.read_bytes():
            _copy_for_target(file, folder / soname, prefix, paths, renamed.get(file))
            origins[folder / soname] = file
        if target.has_library(soname):  # nine tenths of conda-forge's libstdc++ are for debuggers
            strip = job.environment.toolchain.compilers.binutils["strip"]
            job.runner.run("Bundling", [strip, "--strip-debug", folder / soname])
    return Staged(wheel, (folder,), origins, frozenset(filter(target.has_library, bundled)))


def _to_bundle(
    sonames: Iterable[str], available: Mapping[str, Path], target: Target
) -> dict[str, Path]:
    """Return, by soname, the available libraries that must be bundled to meet these needs."""
    # These have no symbol versions, so nothing shows whether the target's release would do.
    unversioned = library_table("seldom_installed").keys() - _NEVER_BUNDLED

    def is_lacking(name: str) -> bool:
        return name in unversioned or not (target.has_library(name) or target_library(name))

    found: dict[str, Path] = {}
    pending = list(filter(is_lacking, sonames))
    while pending:
        name = pending.pop()
        if name in available and name not in found and not GLIBC_OWN_NAME.fullmatch(name):
            elf = read_elf_tables(found.setdefault(name, available[name]))
            pending += filter(is_lacking, elf.needed)
            pending += (
                need.library
                for need in elf.version_needs
                if target.has_library(need.library)
                and not (need.weak or has_version(target, need.version))
            )
    return found


def _is_among(library: Library, sonames: Iterable[str]) -> bool:
    return any(soname.startswith(f"lib{name}.so") for soname in sonames for name in library.links)


def _copy_for_target(
    file: Path,
    copy: Path,
    prefix: Path,
    paths: Mapping[str, str],
    renamed: tuple[str, str] | None = None,
) -> None:
    """Copy a file, with the target's folders in place of the prefix's in a binary's strings.

    `renamed` has the old and the new name of a variable that the binary reads.
    """
    copy.parent.mkdir(parents=True, exist_ok=True)
    if not (content := file.read_bytes()).startswith(b"\x7fELF"):
        shutil.copyfile(file, copy)
        return

    def for_target(string: re.Match[bytes]) -> bytes:
        text = string[0].rstrip(b"\0")
        for old, new in _replacements(prefix, paths):
            text = re.sub(re.escape(old) + rb"(?![\w.-])", new, text)
        # conda leaves room for a prefix of 255 bytes, and fills what it does not use with zeros.
        return text.ljust(len(string[0]), b"\0")

    if renamed:
        content = content.replace(_c_string(renamed[0]), _c_string(renamed[1]))
    copy.write_bytes(re.sub(re.escape(bytes(prefix)) + rb"[^\0]*\0*", for_target, content))


def _replacements(prefix: Path, paths: Mapping[str, str]) -> Iterator[tuple[bytes, bytes]]:
    """Yield each path in the prefix with the target's, the longest first."""
    for place in sorted(paths, key=len, reverse=True):
        yield bytes(prefix / place), paths[place].encode()
    yield bytes(prefix), b"/usr"


def _private_name(variable: str, project: str, library: Path) -> str:
    """Return a name of the same length, for the bundled library to read in the variable's place.

    Under its own name, it would mislead other copies of the library, and child processes. Only the
    start changes, since a linker may share the end with another string.
    """
    if _c_string(variable) not in library.read_bytes():
        return variable
    return f"_{fingerprint(project)[:3]}{variable[4:]}"


def _c_string(text: str) -> bytes:
    return f"\0{text}\0".encode()


def _compile_finder(job: Job, variable: str, private: str, pattern: str, folder: Path) -> Path:
    """Compile the library that sets `private` to `variable`, or else to the bundled files."""
    place = pattern.rpartition("/")[0] if "*" in pattern else pattern
    finder = folder / f"libbuildkit_{variable.lower()}.so"
    source = data_folder("toolchains") / "library-paths.c"
    defines = [f'-DVARIABLE="{variable}"', f'-DPRIVATE="{private}"', f'-DPLACE="{place}"']
    command = [job.environment.files.cc, "-shared", "-fPIC", "-s", *defines, source, "-ldl"]
    job.runner.run("Bundling", [*command, f"-Wl,-soname,{finder.name}", "-o", finder], folder)
    return finder
