"""Choosing and getting the C and C++ compilers."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import conda, entries, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest, write_if_changed
from buildkit.target.profile import CompilerFamily, Profile, version_key
from buildkit.toolchain.sysroot import CONDA_TRIPLE

_DEFAULT_VERSIONS: dict[CompilerFamily, str] = {"gcc": "14", "clang": "19"}
_BINUTILS = ("ar", "ranlib", "strip", "nm", "objcopy")
_BEHIND_DRIVER = ("cc1", "cc1plus", "as", "ld")


@dataclass(frozen=True)
class CompilerChoice:
    """The user's own compilers, or with no paths, those to fetch from conda-forge."""

    family: CompilerFamily
    version: str
    cc: Path | None = None
    cxx: Path | None = None

    def __str__(self) -> str:
        return f"{self.family} {self.version} from {self.cxx or 'conda-forge'}"


@dataclass(frozen=True)
class Compilers:
    family: CompilerFamily
    version: str
    cc: Path
    cxx: Path
    binutils: Mapping[str, Path]
    identity: str
    """Changes with the compilers' files, and not with their place."""
    flags: tuple[str, ...] = ()
    """What the driver needs to find its own headers and libraries."""
    link_flags: tuple[str, ...] = ()
    own_sysroot: Path | None = None
    """A sysroot whose programs run on the build machine; with none, the machine's own libc."""
    prefix: Path | None = None
    """Set for those from conda-forge."""

    @property
    def maps_paths(self) -> bool:
        """Whether it has -ffile-prefix-map."""
        return version_key(self.version) >= ((10,) if self.family == "clang" else (8,))

    def find_library(self, name: str) -> Path | None:
        """Where the linker would find one of the compiler's own libraries."""
        answer = process.run([self.cxx, *self.flags, f"-print-file-name={name}"])
        path = Path(answer.tail(1))
        return path.resolve() if answer.ok and path.is_absolute() and path.exists() else None

    def openmp_library(self) -> Path | None:
        return self.find_library("libomp.so" if self.family == "clang" else "libgomp.so")

    def runtime_folders(self) -> list[Path]:
        """The folders that hold the compiler's OpenMP and other run-time libraries."""
        found = (self.openmp_library(), self.find_library("libatomic.so"))
        return list(dict.fromkeys(path.parent for path in found if path))


def choose_compilers(
    profile: Profile, accepted: Mapping[CompilerFamily, str] | None = None
) -> CompilerChoice:
    """Decide without downloading. `accepted` gives a recipe's families and oldest versions."""
    wanted, accepted = profile.compiler, accepted or {}
    if wanted.cc and wanted.cxx:
        choice = _identify(_locate(wanted.cc), _locate(wanted.cxx))
    else:
        family = wanted.family or next(iter(accepted), "gcc")
        default = max(_DEFAULT_VERSIONS[family], accepted.get(family, "0"), key=version_key)
        choice = CompilerChoice(family, wanted.version or default)
    oldest = accepted.get(choice.family)
    if accepted and (oldest is None or version_key(choice.version) < version_key(oldest)):
        usable = " or ".join(f"{family} {version}" for family, version in accepted.items())
        raise InputError(
            f"Profile '{profile.name}' asks for {choice}, but the recipe needs at least {usable}.",
            "Remove [compiler] from the profile, and buildkit fetches a suitable one.",
        )
    return choice


def get_compilers(context: Context, choice: CompilerChoice) -> Compilers:
    if choice.cc and choice.cxx:
        binutils, identity = _binutils_of(choice.cc), _identity_of(choice.cc, choice.cxx)
        return Compilers(choice.family, choice.version, choice.cc, choice.cxx, binutils, identity)
    gcc = choice.version if choice.family == "gcc" else _DEFAULT_VERSIONS["gcc"]
    specs = [f"gxx_impl_linux-64={gcc}", f"sysroot_linux-64={conda.OLDEST_GLIBC}"]
    if choice.family == "clang":
        specs += [f"{name}={choice.version}" for name in ("clangxx", "lld", "llvm-openmp")]
    name = f"{choice.family}-{choice.version}"
    prefix = conda.environment(context, name, specs, adjust=_drop_built_in_rpath)
    programs = prefix / "bin"
    # This lets the linker see libgomp behind another library, without recording the folder.
    link_flags = [f"-Wl,-rpath-link,{prefix / 'lib'}"]
    if choice.family == "clang":
        cc, cxx = programs / "clang", programs / "clang++"
        flags = ["--no-default-config", f"--target={CONDA_TRIPLE}", f"--gcc-toolchain={prefix}"]
        link_flags.append("-fuse-ld=lld")
    else:
        cc, cxx = programs / f"{CONDA_TRIPLE}-gcc", programs / f"{CONDA_TRIPLE}-g++"
        flags = []
    return Compilers(
        choice.family,
        _identify(cc, cxx).version,
        cc,
        cxx,
        {tool: programs / f"{CONDA_TRIPLE}-{tool}" for tool in _BINUTILS},
        fingerprint(entries.inputs_of(prefix)),
        tuple(flags),
        tuple(link_flags),
        own_sysroot=prefix / CONDA_TRIPLE / "sysroot",
        prefix=prefix,
    )


def _drop_built_in_rpath(prefix: Path) -> None:
    """conda-forge's gcc would record its own folder in everything that it links."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        write_if_changed(specs, re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))


def _locate(program: str) -> Path:
    if found := shutil.which(program):
        return Path(found).absolute()
    raise UnavailableError(
        f"The profile's compiler {program} is not an executable file"
        + ("." if os.sep in program else " on PATH."),
        "Correct 'cc' and 'cxx' under [compiler], or remove both and buildkit fetches its own.",
    )


def _identify(cc: Path, cxx: Path) -> CompilerChoice:
    answer = process.run([cxx, "-dM", "-E", "-x", "c++", os.devnull], timeout=60)
    macros = dict(re.findall(r"#define (\w+) (\d+)$", answer.output, re.MULTILINE))
    if "__clang_major__" in macros:
        version = f"{macros['__clang_major__']}.{macros['__clang_minor__']}"
        return CompilerChoice("clang", version, cc, cxx)
    if "__GNUC__" in macros:
        return CompilerChoice("gcc", f"{macros['__GNUC__']}.{macros['__GNUC_MINOR__']}", cc, cxx)
    raise UnavailableError(
        f"{cxx} does not work as a gcc or clang C++ compiler.\n{answer.tail(5)}".strip(),
        "Correct 'cxx' under [compiler].",
    )


def _identity_of(cc: Path, cxx: Path) -> str:
    """A driver may be a wrapper script, so this also reads the programs behind it."""
    behind = [process.run([cxx, f"-print-prog-name={name}"]).tail(1) for name in _BEHIND_DRIVER]
    programs = [shutil.which(str(each), path=process.SYSTEM_PATH) for each in (cc, cxx, *behind)]
    digests = [file_digest(Path(program)) for program in programs if program]
    return fingerprint(digests, process.run([cxx, "--version"]).output.partition("\n")[0])


def _binutils_of(cc: Path) -> dict[str, Path]:
    named = {tool: process.run([cc, f"-print-prog-name={tool}"]).tail(1) for tool in _BINUTILS}
    found = {tool: shutil.which(name, path=process.SYSTEM_PATH) for tool, name in named.items()}
    return {tool: Path(path).resolve() for tool, path in found.items() if path}
