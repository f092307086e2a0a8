"""Make conda-forge's libraries work once they are bundled into a wheel.

As installed, they seek their certificates, settings, plugins and data in the cache. The copies that
are bundled name the target's folders in its place. Plugins and data that no target has in a fitting
version go into the wheel, with a tiny library that tells their owner where they are.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from buildkit.audit.findings import library_table
from buildkit.audit.rules.versions import has_version
from buildkit.audit.run import load_target
from buildkit.audit.target import GLIBC_OWN_NAME, target_library
from buildkit.binary.elf import read_elf_tables
from buildkit.binary.facts import ElfFacts
from buildkit.binary.read import wheel_binaries
from buildkit.binary.wheel import WheelName
from buildkit.builder.drivers import Job
from buildkit.builder.env.libraries import installed_libraries, shared_libraries
from buildkit.core.context import fingerprint
from buildkit.core.files import data_folder
from buildkit.core.process import find_patchelf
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
    prefix = job.environment.libraries
    return _Stager(job, prefix).stage(wheel) if prefix else Staged(wheel)


class _Stager:
    def __init__(self, job: Job, prefix: Path) -> None:
        self._job, self._prefix, self._target = job, prefix, load_target(job.plan.profile)
        self._folder = job.workspace.empty("staged-libraries")
        self._available, self._known = shared_libraries(prefix), installed_libraries(prefix)
        self._paths = _USUAL_PATHS | {k: v for it in self._known for k, v in it.paths.items()}
        self._renamed: dict[Path, tuple[str, str]] = {}
        """For a library, the old and the new name of a variable that it reads."""

    def stage(self, wheel: Path) -> Staged:
        job, target, folder = self._job, self._target, self._folder
        if not job.plan.as_library:
            wheel = self._with_plugins_and_data(wheel)
        origins: dict[Path, Path | None] = dict.fromkeys(folder.glob("*.so"))
        bundled = self._to_bundle(wheel_binaries(wheel).values())
        for soname, file in bundled.items():
            # The others are left to the repair, which prefers the toolchain's own runtimes.
            is_special = file.parent != self._prefix / "lib" or target.has_library(soname)
            if is_special or file in self._renamed or bytes(self._prefix) in file.read_bytes():
                self._copy_for_target(file, folder / soname)
                origins[folder / soname] = file
            if target.has_library(soname):  # most of conda-forge's libstdc++ is for debuggers
                strip = job.environment.toolchain.compilers.binutils["strip"]
                job.runner.run("Bundling", [strip, "--strip-debug", folder / soname])
        return Staged(wheel, (folder,), origins, frozenset(filter(target.has_library, bundled)))

    def _to_bundle(self, binaries: Iterable[ElfFacts]) -> dict[str, Path]:
        """Return, by soname, the available libraries that must be bundled for these binaries."""
        target = self._target
        # These have no symbol versions, so nothing shows whether the target's release would do.
        unversioned = library_table("seldom_installed").keys() - _NEVER_BUNDLED

        def is_lacking(name: str) -> bool:
            return name in unversioned or not (target.has_library(name) or target_library(name))

        found: dict[str, Path] = {}
        pending = [name for elf in binaries for name in elf.needed if is_lacking(name)]
        while pending:
            name = pending.pop()
            is_left = name in self._job.plan.provided or GLIBC_OWN_NAME.fullmatch(name)
            if name in self._available and name not in found and not is_left:
                elf = read_elf_tables(found.setdefault(name, self._available[name]))
                pending += filter(is_lacking, elf.needed)
                pending += (
                    need.library
                    for need in elf.version_needs
                    if target.has_library(need.library)
                    and not (need.weak or has_version(target, need.version))
                )
        return found

    def _with_plugins_and_data(self, wheel: Path) -> Path:
        """Return the wheel with the files that its libraries load, and a finder for each kind."""
        if not (owners := [each for each in self._known if each.bundle]):
            return wheel
        needs = {member: self._to_bundle([elf]) for member, elf in wheel_binaries(wheel).items()}
        name, tree = WheelName.of(wheel), self._job.workspace.empty("staged-wheel")
        unpack(wheel, tree)
        for library in owners:
            stem = f"lib{library.links[0]}.so"
            users = {
                member: file
                for member, libraries in needs.items()
                for soname, file in libraries.items()
                if soname.startswith(stem)
            }
            for variable, patterns in library.bundle.items() if users else ():
                files = (file for pattern in patterns for file in self._prefix.glob(pattern))
                for file in filter(Path.is_file, files):
                    place = file.relative_to(self._prefix)
                    self._copy_for_target(file, tree / f"{name.project}.libs" / place)
                private = _private_name(variable, name.project, owner := min(users.values()))
                self._renamed[owner] = variable, private
                finder = _compile_finder(self._job, variable, private, patterns[0], self._folder)
                for user in users:
                    change = ("--add-needed", finder.name, tree / user)
                    self._job.runner.run("Bundling", [find_patchelf(), *change])
        if not self._renamed:
            return wheel
        [dist_info] = tree.glob("*.dist-info")
        pack(tree, dist_info.name, name, packed := self._folder / wheel.name)
        return packed

    def _copy_for_target(self, file: Path, copy: Path) -> None:
        """Copy a file, with the target's folders in place of the prefix's in a binary's strings."""
        places = sorted(self._paths.items(), key=lambda each: len(each[0]), reverse=True)

        def for_target(string: re.Match[bytes]) -> bytes:
            text = string[0].rstrip(b"\0")
            for place, path in (*places, ("", "/usr")):
                old = re.escape(bytes(self._prefix / place))
                text = re.sub(old + rb"(?![\w.-])", path.encode(), text)
            # conda leaves room for a prefix of 255 bytes, and fills the rest of it with zeros.
            return text.ljust(len(string[0]), b"\0")

        if (content := file.read_bytes()).startswith(b"\x7fELF"):
            content = re.sub(re.escape(bytes(self._prefix)) + rb"[^\0]*\0*", for_target, content)
        if names := self._renamed.get(file):
            content = content.replace(_c_string(names[0]), _c_string(names[1]))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)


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
    command = (job.environment.files.cc, "-shared", "-fPIC", "-s", *defines, source, "-ldl")
    job.runner.run("Bundling", [*command, f"-Wl,-soname,{finder.name}", "-o", finder], folder)
    return finder
