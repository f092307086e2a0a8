"""Choosing and getting the C and C++ compilers."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest, write_if_changed
from buildkit.core.versions import version_key
from buildkit.network import conda
from buildkit.target.platforms import LibcKind
from buildkit.target.profile import Arch, CompilerFamily, Profile
from buildkit.toolchain.installed_musl import find_installed

DEFAULT_VERSIONS: dict[CompilerFamily, str] = {"gcc": "14", "clang": "19"}
_BINUTILS = ("ar", "ranlib", "strip", "nm", "objcopy")
_OLDEST_CLANG_FOR_MUSL = "19"  # conda-forge's earlier ones come without compiler-rt
_WITHOUT_GCC = ("-stdlib=libc++", "--gcc-toolchain=/nonexistent", "-Qunused-arguments")
_BEHIND_DRIVER = ("cc1", "cc1plus", "as", "ld")


@dataclass(frozen=True)
class CompilerChoice:
    """The user's own compilers, or with no paths, those to fetch from conda-forge."""

    family: CompilerFamily
    version: str
    cc: Path | None = None
    cxx: Path | None = None
    """None beside a `cc` that has no C++ library."""
    arch: Arch = "x86_64"
    libc: LibcKind = "glibc"

    @property
    def has_cxx(self) -> bool:
        return bool(self.cxx or not self.cc)

    def __str__(self) -> str:
        return f"{self.family} {self.version} from {self.cxx or self.cc or 'conda-forge'}"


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

    @property
    def variables(self) -> dict[str, str]:
        """CC, CXX, AR and the rest."""
        programs = {"cc": self.cc, "cxx": self.cxx, **self.binutils}
        return {tool.upper(): str(path) for tool, path in programs.items()}

    def find_library(self, name: str) -> Path | None:
        """Where the linker would find one of the compiler's own libraries."""
        answer = process.run([self.cxx, *self.flags, f"-print-file-name={name}"])
        path = Path(answer.tail(1))
        return path.resolve() if answer.ok and path.is_absolute() and path.exists() else None

    def library_folders(self, *flags: str) -> list[str]:
        """Those that the driver searches without being told."""
        answer = process.run([self.cxx, *self.flags, *flags, "-print-search-dirs"])
        folders = answer.tail(1).removeprefix("libraries: =").split(":")
        return sorted({os.path.normpath(each) for each in folders if Path(each).is_dir()})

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
    arch, libc = profile.arch, profile.libc.kind
    installed = find_installed(profile)
    if installed and (wanted.cc or wanted.family != "clang"):
        choice = _identify(installed.cc, installed.cxx, arch, libc)
    elif wanted.cc and wanted.cxx:
        choice = _identify(_locate(wanted.cc), _locate(wanted.cxx), arch, libc)
    else:
        family = _family_to_fetch(profile, accepted)
        default = max(DEFAULT_VERSIONS[family], accepted.get(family, "0"), key=version_key)
        choice = CompilerChoice(family, wanted.version or default, arch=arch, libc=libc)
    oldest = accepted.get(choice.family)
    if accepted and (oldest is None or version_key(choice.version) < version_key(oldest)):
        usable = " or ".join(f"{family} {version}" for family, version in accepted.items())
        raise InputError(
            f"Profile '{profile.name}' asks for {choice}, but the recipe needs at least {usable}.",
            clang_instead(profile)
            if installed
            else "Remove [compiler] from the profile, and buildkit fetches a suitable one.",
        )
    return choice


def clang_instead(profile: Profile) -> str:
    """The cure for an installed musl toolchain that cannot serve."""
    own = (
        " Move its path from 'cc' to toolchain = [...] under [libc]." if profile.compiler.cc else ""
    )
    return (
        "buildkit's clang works on that toolchain's musl, and brings C++ and OpenMP: set "
        f'family = "clang" under [compiler], in a profile that extends this one.{own} For Alpine, '
        "--profile musllinux_1_2 works too."
    )


def _family_to_fetch(profile: Profile, accepted: Mapping[CompilerFamily, str]) -> CompilerFamily:
    wanted = profile.compiler
    if not profile.is_cross:
        return wanted.family or next(iter(accepted), "gcc")
    family: CompilerFamily = "clang" if profile.libc.kind == "musl" else "gcc"
    oldest = _OLDEST_CLANG_FOR_MUSL if family == "clang" else "0"
    if wanted.family not in (None, family) or version_key(wanted.version or oldest) < version_key(
        oldest
    ):
        raise InputError(
            f"For {profile.libc.kind} on {profile.arch}, buildkit fetches only {family}"
            + (f" {oldest} or later." if family == "clang" else "."),
            "Remove [compiler] from the profile, or name your own as 'cc' and 'cxx' there.",
        )
    return family


def default_compilers(context: Context) -> Compilers:
    """gcc, for programs of the build machine."""
    return get_compilers(context, CompilerChoice("gcc", DEFAULT_VERSIONS["gcc"]))


def get_compilers(context: Context, choice: CompilerChoice) -> Compilers:
    if cc := choice.cc:
        cxx = choice.cxx or cc  # CMake enables C++ unless told otherwise, even with no such file
        binutils, identity = _binutils_of(cc), _identity_of(cc, cxx)
        return Compilers(choice.family, choice.version, cc, cxx, binutils, identity)
    triple, platform = conda.triple(choice.arch), conda.platform(choice.arch)
    gcc = choice.version if choice.family == "gcc" else DEFAULT_VERSIONS["gcc"]
    specs = [f"gxx_impl_{platform}={gcc}", f"sysroot_{platform}={conda.OLDEST_GLIBC}"]
    if choice.family == "clang":
        specs += [f"{name}={choice.version}" for name in ("clangxx", "lld", "llvm-openmp")]
    name = conda.name_for(f"{choice.family}-{choice.version}", choice.arch)
    prefix = conda.environment(context, name, specs, adjust=drop_built_in_rpath)
    programs = prefix / "bin"
    # This lets the linker see libgomp behind another library, without recording the folder.
    libraries = prefix / ("lib" if choice.arch == "x86_64" else f"{triple}/lib")
    if not (libraries / "libgomp.so.1").exists():  # later cross compilers keep it with gcc's files
        libraries = next(prefix.glob(f"lib/gcc/{triple}/*"), libraries)
    flags, link_flags = [], [f"-Wl,-rpath-link,{libraries}"]
    cc, cxx = programs / f"{triple}-gcc", programs / f"{triple}-g++"
    if choice.family == "clang":
        cc, cxx = programs / "clang", programs / "clang++"
        flags = ["--no-default-config", f"--target={triple}", f"--gcc-toolchain={prefix}"]
        link_flags.append("-fuse-ld=lld")
    if choice.libc == "musl":
        flags = ["--no-default-config", f"--target={choice.arch}-linux-musl", *_WITHOUT_GCC]
        link_flags = ["-fuse-ld=lld", "-rtlib=compiler-rt", "-unwindlib=libunwind"]
    return Compilers(
        choice.family,
        _identify(cc, cxx, choice.arch, choice.libc, *flags).version,
        cc,
        cxx,
        {tool: programs / f"{triple}-{tool}" for tool in _BINUTILS},
        fingerprint(cache.inputs_of(prefix)),
        tuple(flags),
        tuple(link_flags),
        own_sysroot=prefix / triple / "sysroot",
        prefix=prefix,
    )


def drop_built_in_rpath(prefix: Path) -> None:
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


def _identify(
    cc: Path, cxx: Path | None, arch: Arch, libc: LibcKind, *flags: str
) -> CompilerChoice:
    answer = process.run(
        [cxx or cc, *flags, "-dM", "-E", "-x", "c++" if cxx else "c", os.devnull], timeout=60
    )
    macros = dict(re.findall(r"#define (\w+) (\d+)$", answer.output, re.MULTILINE))
    if "__GNUC__" in macros and f"__{arch}__" not in macros:
        raise InputError(
            f"{cxx or cc} does not compile for {arch}.",
            "Correct 'cc' and 'cxx' under [compiler], or remove both and buildkit fetches its own.",
        )
    if "__clang_major__" in macros:
        version = f"{macros['__clang_major__']}.{macros['__clang_minor__']}"
        return CompilerChoice("clang", version, cc, cxx, arch, libc)
    if "__GNUC__" in macros:
        version = f"{macros['__GNUC__']}.{macros['__GNUC_MINOR__']}"
        return CompilerChoice("gcc", version, cc, cxx, arch, libc)
    raise UnavailableError(
        f"{cxx or cc} does not work as a gcc or clang C++ compiler.\n{answer.tail(5)}".strip(),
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
