"""Make conda-forge's libraries work once they are bundled into a wheel.

As installed, they seek their certificates, settings, plugins and data in the cache. So the repair
is given edited copies, which name the target's folders instead. Two things cannot be written into a
library, and each is left to a tiny helper library that is bundled with it:

- where the wheel is installed, for the plugins and data that go into it (library-paths.c);
- where the target's distribution keeps a file, such as its certificates (library-fopen.c).
"""

import json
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

# Where a system keeps what conda keeps in these places of a prefix. The rest is under /usr.
_USUAL_PATHS = {
    "etc": "/etc",
    "var": "/var",
    "run": "/run",
    "ssl/cacert.pem": "/etc/ssl/certs/ca-certificates.crt",
    "": "/usr",
}
# Where other distributions keep these files of Debian's: Red Hat's family, and then SUSE.
_OTHER_PLACES = {
    "/etc/ssl/certs/ca-certificates.crt": ("/etc/pki/tls/cert.pem", "/etc/ssl/ca-bundle.pem"),
    "/etc/ldap/ldap.conf": ("/etc/openldap/ldap.conf",),
}
_NEVER_BUNDLED = {"libGL.so.1", "libatomic.so.1"}  # a driver's front, and one with shared locks


@dataclass(frozen=True)
class ReadyToBundle:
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


def prepare_libraries(job: Job, wheel: Path) -> ReadyToBundle:
    """Prepare the libraries from conda-forge that a raw wheel needs, for the repair to bundle."""
    prefix = job.environment.libraries
    return _Preparer(job, prefix).prepare(wheel) if prefix else ReadyToBundle(wheel)


class _Preparer:
    """Writes the edited copies and the helper libraries into a folder of the workspace."""

    def __init__(self, job: Job, prefix: Path) -> None:
        self._job, self._prefix, self._target = job, prefix, load_target(job.plan.profile)
        self._folder = job.workspace.empty("prepared-libraries")
        self._available, self._known = shared_libraries(prefix), installed_libraries(prefix)
        self._paths = _USUAL_PATHS | {k: v for it in self._known for k, v in it.paths.items()}
        self._renamed: dict[Path, tuple[str, str]] = {}
        """For a library, the old and the new name of a variable that it reads."""

    def prepare(self, wheel: Path) -> ReadyToBundle:
        job, target, folder = self._job, self._target, self._folder
        if not job.plan.as_library:
            wheel = self._with_plugins_and_data(wheel)
        bundled = self._to_bundle(wheel_binaries(wheel).values())
        replaced = frozenset(filter(target.has_library, bundled))
        copies = {}
        for soname, file in bundled.items():
            # The others are left to the repair, which prefers the toolchain's own runtimes.
            would_be_missed = file.parent != self._prefix / "lib" or soname in replaced
            if would_be_missed or file in self._renamed or bytes(self._prefix) in file.read_bytes():
                self._copy_for_target(file, folder / soname)
                copies[folder / soname] = file
        for soname in replaced:  # most of conda-forge's libstdc++ is for debuggers
            strip = job.environment.toolchain.compilers.binutils["strip"]
            job.runner.run("Bundling", [strip, "--strip-debug", folder / soname])
        self._try_other_places([copy for copy in copies if copy.name not in replaced])
        helpers = dict.fromkeys(folder.glob("libbuildkit_*.so"))
        return ReadyToBundle(wheel, (folder,), helpers | copies, replaced)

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
        """Return the wheel with the files that its libraries load, and a helper to find them."""
        if not (owners := [each for each in self._known if each.bundle]):
            return wheel
        needs = {member: self._to_bundle([elf]) for member, elf in wheel_binaries(wheel).items()}
        name, tree = WheelName.of(wheel), self._job.workspace.empty("prepared-wheel")
        libs = tree / f"{name.project}.libs"
        unpack(wheel, tree)
        for library in owners:
            stem = f"lib{library.links[0]}"
            users = {
                member: file
                for member, libraries in needs.items()
                for soname, file in libraries.items()
                if soname.startswith(stem)
            }
            for variable, patterns in library.bundle.items() if users else ():
                files = (file for pattern in patterns for file in self._prefix.glob(pattern))
                for file in filter(Path.is_file, files):
                    self._copy_for_target(file, libs / file.relative_to(self._prefix))
                private = _private_name(variable, name.project, min(users.values()))
                self._renamed |= dict.fromkeys(users.values(), (variable, private))
                place = re.sub(r"/[^/]*\*.*", "", patterns[0])  # the part without a wildcard
                strings = {"VARIABLE": variable, "PRIVATE": private, "PLACE": place}
                defines = {key: json.dumps(text) for key, text in strings.items()}
                helper = self._compile_helper(variable.lower(), "library-paths.c", defines)
                for user in users:
                    self._patch(tree / user, "--add-needed", helper.name)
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
            for place, path in places:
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

    def _try_other_places(self, copies: list[Path]) -> None:
        """If a copy names a file of `_OTHER_PLACES`, make the copies' fopen try those places too.

        That goes for all of them, since curl leaves it to OpenSSL to open the certificates.
        """
        contents = map(Path.read_bytes, copies)
        if not any(path.encode() in content for content in contents for path in _OTHER_PLACES):
            return
        pairs = [(path, other) for path, others in _OTHER_PLACES.items() for other in others]
        rows = ",".join(f'{{"{path}","{other}"}}' for path, other in pairs)
        helper = self._compile_helper("fopen", "library-fopen.c", {"OTHER_PLACES": rows})
        functions = ("fopen", "fopen64")
        renaming = self._folder / "renaming.txt"
        renaming.write_text("".join(f"{name} buildkit_{name}\n" for name in functions))
        for copy in copies:
            if read_elf_tables(copy).imports.intersection(functions):
                for name in functions:
                    self._patch(copy, "--clear-symbol-version", name)
                self._patch(copy, "--rename-dynamic-symbols", renaming)
                self._patch(copy, "--add-needed", helper.name)

    def _compile_helper(self, name: str, source: str, defines: Mapping[str, str]) -> Path:
        """Compile a source in toolchains/ into a library among the edited ones."""
        helper, compiler = self._folder / f"libbuildkit_{name}.so", self._job.environment.files.cc
        flags = ["-shared", "-fPIC", "-s", f"-Wl,-soname,{helper.name}"]
        flags += [f"-D{key}={value}" for key, value in defines.items()]
        file = data_folder("toolchains") / source
        self._job.runner.run(
            "Bundling", [compiler, *flags, file, "-ldl", "-o", helper], self._folder
        )
        return helper

    def _patch(self, binary: Path, option: str, value: str | Path) -> None:
        self._job.runner.run("Bundling", [find_patchelf(), option, value, binary])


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
