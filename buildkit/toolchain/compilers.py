"""Choose the C and C++ compilers, and fetch them from conda-forge or examine the user's own."""

import functools
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from buildkit.binary.elf import read_elf_tables
from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest, write_if_changed
from buildkit.core.versions import version_key
from buildkit.network import conda
from buildkit.target.platforms import LibcKind
from buildkit.target.profile import Arch, CompilerFamily, Profile

DEFAULT_VERSIONS: dict[CompilerFamily, str] = {"gcc": "14", "clang": "19"}
_BINUTILS = ("ar", "ranlib", "strip", "nm", "objcopy")
_OLDEST_CLANG_FOR_MUSL = "19"  # conda-forge's earlier ones come without compiler-rt
_WITHOUT_GCC = ("-stdlib=libc++", "--gcc-toolchain=/nonexistent", "-Qunused-arguments")
_BEHIND_DRIVER = ("cc1", "cc1plus", "as", "ld")
_MUSL_HEADER = "/bits/alltypes.h"  # only musl has it
_CORRECT_COMPILERS = (
    "Correct 'cc' and 'cxx' under [compiler], or remove both and buildkit fetches its own."
)


@dataclass(frozen=True)
class CompilerChoice:
    """The compilers that a build will use: the user's own, or with no paths, conda-forge's."""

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
    """C and C++ compilers that are ready to run, with their binutils and the flags they need."""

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
    """Their conda prefix, if they come from conda-forge."""
    arch: Arch = "x86_64"

    @property
    def maps_paths(self) -> bool:
        """Whether the compilers have -ffile-prefix-map."""
        return version_key(self.version) >= ((10,) if self.family == "clang" else (8,))

    @property
    def build_machine_flags(self) -> list[str]:
        """The flags with which they compile programs that run on the build machine."""
        return [*self.flags, *([f"--sysroot={self.own_sysroot}"] if self.own_sysroot else [])]

    @property
    def variables(self) -> dict[str, str]:
        """The variables CC, CXX, AR and so on."""
        programs = {"cc": self.cc, "cxx": self.cxx, **self.binutils}
        return {tool.upper(): str(path) for tool, path in programs.items()}

    def find_library(self, name: str) -> Path | None:
        """Return where the linker would find one of the compiler's own libraries."""
        answer = process.run([self.cxx, *self.flags, f"-print-file-name={name}"])
        path = Path(answer.tail(1))
        return path.resolve() if answer.ok and path.is_absolute() and path.exists() else None

    def library_folders(self, *flags: str) -> list[str]:
        """Return the folders that the compiler searches for libraries by itself."""
        answer = process.run([self.cxx, *self.flags, *flags, "-print-search-dirs"])
        folders = answer.tail(1).removeprefix("libraries: =").split(":")
        return sorted({os.path.normpath(each) for each in folders if Path(each).is_dir()})

    def openmp_library(self) -> Path | None:
        return self.find_library("libomp.so" if self.family == "clang" else "libgomp.so")

    def runtime_folders(self) -> list[Path]:
        """Return the folders with the compiler's OpenMP and other run-time libraries."""
        found = (self.openmp_library(), self.find_library("libatomic.so"))
        return list(dict.fromkeys(path.parent for path in found if path))


@dataclass(frozen=True)
class InstalledMusl:
    """A GCC for musl that the user has installed: a musl-gcc wrapper, a full one, or Occlum's."""

    cc: Path
    cxx: Path | None
    """None if it has no C++ library."""
    headers: Path
    libdir: Path


def choose_compilers(
    profile: Profile, accepted: Mapping[CompilerFamily, str] | None = None
) -> CompilerChoice:
    """Choose the compilers for a profile, without downloading them.

    `accepted` gives the families that a recipe works with, and the oldest version of each.
    """
    wanted, accepted = profile.compiler, accepted or {}
    arch, libc = profile.arch, profile.libc.kind
    installed = find_installed_musl(profile)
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
            suggest_clang(profile)
            if installed
            else "Remove [compiler] from the profile, and buildkit fetches a suitable one.",
        )
    return choice


def get_compilers(context: Context, choice: CompilerChoice) -> Compilers:
    """Return the chosen compilers, and fetch them if need be."""
    if cc := choice.cc:
        cxx = choice.cxx or cc  # CMake enables C++ unless told otherwise, even with no such file
        binutils, identity = _binutils_of(cc), _identity_of(cc, cxx)
        return Compilers(
            choice.family, choice.version, cc, cxx, binutils, identity, arch=choice.arch
        )
    triple, platform = conda.triple(choice.arch), conda.platform(choice.arch)
    gcc = choice.version if choice.family == "gcc" else DEFAULT_VERSIONS["gcc"]
    specs = [f"gxx_impl_{platform}={gcc}", f"sysroot_{platform}={conda.OLDEST_GLIBC}"]
    if choice.family == "clang":
        specs += [f"{name}={choice.version}" for name in ("clangxx", "lld", "llvm-openmp")]
    name = conda.name_for(f"{choice.family}-{choice.version}", choice.arch)
    is_cross_clang = choice.family == "clang" and choice.arch == "aarch64"
    adjust = _give_clang_aarch64_builtins if is_cross_clang else drop_built_in_rpath
    prefix = conda.environment(context, name, specs, adjust=adjust)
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
        arch=choice.arch,
    )


def default_compilers(context: Context) -> Compilers:
    """Return conda-forge's gcc, for programs that run on the build machine."""
    return get_gcc(context, "x86_64")


def get_gcc(context: Context, arch: Arch) -> Compilers:
    """Return the default version of conda-forge's gcc for a processor."""
    return get_compilers(context, CompilerChoice("gcc", DEFAULT_VERSIONS["gcc"], arch=arch))


def drop_built_in_rpath(prefix: Path) -> None:
    """Stop conda-forge's gcc from recording its own folder in all that it links."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        write_if_changed(specs, re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))


def suggest_clang(profile: Profile) -> str:
    """Return the fix for an installed musl toolchain that lacks something: use clang."""
    own = (
        " Move its path from 'cc' to toolchain = [...] under [libc]." if profile.compiler.cc else ""
    )
    return (
        "buildkit's clang works on that toolchain's musl, and brings C++ and OpenMP: set "
        f'family = "clang" under [compiler], in a profile that extends this one.{own} For Alpine, '
        "--profile musllinux_1_2 works too."
    )


def find_installed_musl(profile: Profile) -> InstalledMusl | None:
    """Return the musl compiler that the profile names, or None if it names none.

    That is its `cc`, or else the first of its `toolchain` that is installed.
    """
    wanted = profile.compiler
    names = (wanted.cc,) if wanted.cc else profile.libc.toolchain
    if profile.libc.kind != "musl" or not names:
        return None
    if profile.libc.sysroot:
        if wanted.family == "clang" and not wanted.cc:
            return None
        raise InputError(
            f"Profile '{profile.name}' has a sysroot, and a compiler that uses only its own musl.",
            "Remove one of the two; with a sysroot, extend musllinux_1_2.",
        )
    if not (cc := next(filter(None, map(shutil.which, names)), None)):
        raise UnavailableError(
            f"Profile '{profile.name}' needs {' or '.join(names)}, which is not installed.",
            "Install it and put it on PATH, or use --profile musllinux_1_2, which needs nothing.",
        )
    return _describe_musl_compiler(Path(cc).absolute(), wanted.cxx)


def has_openmp(cc: Path) -> bool:
    """Return whether an installed musl compiler has a libgomp that works in an extension.

    A wrapper finds glibc's, and GCC's own often has static TLS, which musl cannot dlopen.
    """
    library = Path(process.run([cc, "-print-file-name=libgomp.so"], timeout=60).tail(1))
    if not (library.is_absolute() and library.is_file()):
        return False
    facts = read_elf_tables(library)
    return bool(facts.machine) and "libc.so.6" not in facts.needed and not facts.uses_static_tls


def _give_clang_aarch64_builtins(prefix: Path) -> None:
    """Install gcc's support routines for aarch64 under the names of clang's compiler-rt.

    They have the same interface, and conda-forge lacks compiler-rt for most versions of clang.
    """
    triple = conda.triple("aarch64")
    gcc, clang = min(prefix.glob(f"lib/gcc/{triple}/*")), min(prefix.glob("lib/clang/*/include"))
    (folder := clang.with_name("lib") / "linux").mkdir(parents=True, exist_ok=True)
    for name in ("crtbegin", "crtend"):
        shutil.copyfile(gcc / f"{name}S.o", folder / f"clang_rt.{name}-aarch64.o")
    rename = "--redefine-sym=__getauxval=getauxval"  # only glibc exports the first
    objcopy, builtins = prefix / f"bin/{triple}-objcopy", folder / "libclang_rt.builtins-aarch64.a"
    result = process.run([objcopy, "--strip-debug", rename, gcc / "libgcc.a", builtins])
    if not result.ok:
        raise UnavailableError(
            f"Cannot adapt libgcc to musl:\n{result.tail(5)}", f"Check the free space in {prefix}."
        )


def _family_to_fetch(profile: Profile, accepted: Mapping[CompilerFamily, str]) -> CompilerFamily:
    """Return gcc or clang. Fail if a cross build asks for one that conda-forge lacks."""
    wanted = profile.compiler
    if not profile.is_cross:
        return wanted.family or next(iter(accepted), "gcc")
    family: CompilerFamily = "clang" if profile.libc.kind == "musl" else "gcc"
    oldest = _OLDEST_CLANG_FOR_MUSL if family == "clang" else "0"
    is_too_old = version_key(wanted.version or oldest) < version_key(oldest)
    if wanted.family not in (None, family) or is_too_old:
        raise InputError(
            f"For {profile.libc.kind} on {profile.arch}, buildkit fetches only {family}"
            + (f" {oldest} or later." if family == "clang" else "."),
            "Remove [compiler] from the profile, or name your own as 'cc' and 'cxx' there.",
        )
    return family


def _locate(program: str) -> Path:
    if found := shutil.which(program):
        return Path(found).absolute()
    raise UnavailableError(
        f"The profile's compiler {program} is not an executable file"
        + ("." if os.sep in program else " on PATH."),
        _CORRECT_COMPILERS,
    )


def _identify(
    cc: Path, cxx: Path | None, arch: Arch, libc: LibcKind, *flags: str
) -> CompilerChoice:
    """Ask a compiler for its family and version. Fail if it is for another architecture."""
    answer = process.run(
        [cxx or cc, *flags, "-dM", "-E", "-x", "c++" if cxx else "c", os.devnull], timeout=60
    )
    macros = dict(re.findall(r"#define (\w+) (\d+)$", answer.output, re.MULTILINE))
    if "__GNUC__" in macros and f"__{arch}__" not in macros:
        raise InputError(f"{cxx or cc} does not compile for {arch}.", _CORRECT_COMPILERS)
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
    """Return a digest of the compilers and of the programs behind them, as they may be scripts."""
    behind = [process.run([cxx, f"-print-prog-name={name}"]).tail(1) for name in _BEHIND_DRIVER]
    programs = [shutil.which(str(each), path=process.SYSTEM_PATH) for each in (cc, cxx, *behind)]
    digests = [file_digest(Path(program)) for program in programs if program]
    return fingerprint(digests, process.run([cxx, "--version"]).output.partition("\n")[0])


def _binutils_of(cc: Path) -> dict[str, Path]:
    named = {tool: process.run([cc, f"-print-prog-name={tool}"]).tail(1) for tool in _BINUTILS}
    found = {tool: shutil.which(name, path=process.SYSTEM_PATH) for tool, name in named.items()}
    return {tool: Path(path).resolve() for tool, path in found.items() if path}


@functools.cache
def _describe_musl_compiler(cc: Path, named_cxx: str | None) -> InstalledMusl:
    """Ask a compiler where its musl is. Fail if it does not compile for musl."""
    fix = "Name a compiler for musl, such as musl-gcc, or use --profile musllinux_1_2."
    read = process.run([cc, "-M", "-include", "stdio.h", "-x", "c", os.devnull], timeout=60)
    header = re.search(rf"((?:\\ |\S)+){re.escape(_MUSL_HEADER)}", read.output)
    if not (read.ok and header):
        raise InputError(f"{cc} does not compile for musl.", fix)
    # A wrapper's -print-file-name knows nothing of its specs, so ask the linker.
    link = [str(cc), "-shared", "-Wl,--trace", "-x", "c", os.devnull, "-o", os.devnull]
    traced = process.run(link, timeout=60).output
    libc = re.search(r"(?:^|\()(/.*)/libc\.so\)?$", traced, re.MULTILINE)
    if not libc:
        raise InputError(f"{cc} has no shared libc.so to link against.", fix)
    headers = Path(header[1].replace("\\ ", " ")).resolve()
    return InstalledMusl(cc, _working_cxx(cc, named_cxx), headers, Path(libc[1]).resolve())


def _working_cxx(cc: Path, named: str | None) -> Path | None:
    """Return the C++ compiler that goes with `cc`, if it has a C++ library for musl."""
    beside = cc.with_name(re.sub(r"gcc(?!.*gcc)", "g++", cc.name))
    if not (cxx := shutil.which(named or beside)):
        if named:
            raise UnavailableError(
                f"The profile's compiler {named} is not installed.",
                "Correct 'cxx' under [compiler], or remove it.",
            )
        return None
    trial = process.run([cxx, "-M", "-include", "thread", "-x", "c++", os.devnull], timeout=60)
    if trial.ok and _MUSL_HEADER in trial.output:
        return Path(cxx).absolute()
    if named and trial.ok:
        raise InputError(f"{cxx} does not compile for musl.", "Correct 'cxx', or remove it.")
    return None
