"""Tell whether a project has Fortran to compile, and get gfortran for the target."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest, read_text
from buildkit.core.ledger import Input
from buildkit.network import conda
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import DEFAULT_VERSIONS, Compilers, drop_built_in_rpath

_NAME = "gfortran"
_SOURCES = (".f", ".for", ".ftn", ".f77", ".f90", ".f95", ".f03", ".f08")
_BUILD_FILES = ("CMakeLists.txt", "meson.build", "setup.py", "Makefile")
# At the start of a line, so that no `if` is around it.
_REQUIRED = re.compile(
    r"""(?imx) ^(project|enable_language|add_languages) \s* \(
        (?![^)]*(OPTIONAL|required\s*:\s*false)) ([^)]*[\s,\[])? '?fortran['\s)]"""
)
_MENTIONED = re.compile(r"(?i)fortran|f2py|\bFC\b")


@dataclass(frozen=True)
class Fortran:
    """A gfortran that is ready to run, with the flags for the target."""

    compiler: Path
    runtime_folder: Path
    """The folder with libgfortran, which the repair bundles."""
    flags: tuple[str, ...]
    prefix: Path | None = None
    """Its conda prefix, if it comes from conda-forge."""


def requires_fortran(profile: Profile, folder: Path) -> bool:
    """Return whether the profile names a gfortran, or the project in `folder` insists on one."""
    return bool(profile.compiler.fortran) or any(map(_REQUIRED.search, _build_files(folder, "")))


def may_use_fortran(profile: Profile, folder: Path) -> bool:
    """Return whether the target can have gfortran, and the project seems to have a use for it.

    It must have Fortran sources, and mention Fortran in its top two levels of build files. Vendored
    code lies deeper.
    """
    texts = (text for depth in ("", "*/") for text in _build_files(folder, depth))
    if not (_can_have_fortran(profile) and any(map(_MENTIONED.search, texts))):
        return False
    return any(file.suffix.lower() in _SOURCES for file in folder.rglob("*.[fF]*"))


def get_fortran(context: Context, profile: Profile, compilers: Compilers) -> Fortran:
    """Return the profile's own gfortran, or fetch conda-forge's."""
    if not _can_have_fortran(profile):
        raise InputError(
            f"The project needs Fortran, and buildkit has no Fortran compiler for the musl of "
            f"profile '{profile.name}'.",
            "Choose a profile for glibc. Or install a gfortran for musl, and set "
            f'fortran = "PATH/{profile.arch}-linux-musl-gfortran" under [compiler], in a profile '
            "that extends this one.",
        )
    flags = ["-fPIC", *([f"-march={profile.cpu}"] if profile.cpu else [])]
    if compilers.family == "clang":  # every language gets its -fuse-ld=lld
        flags.append(f"-B{compilers.cc.parent}")
    if os.sep in (wanted := profile.compiler.fortran or ""):
        compiler, prefix = _check_installed(context, Path(wanted), profile), None
    else:
        prefix = _fetch(context, profile, compilers)
        compiler = prefix / f"bin/{conda.triple(profile.arch)}-{_NAME}"
    runtime = Path(process.run([compiler, "-print-file-name=libgfortran.so"]).tail(1)).resolve()
    return Fortran(compiler, runtime.parent, tuple(flags), prefix)


def _can_have_fortran(profile: Profile) -> bool:
    """Return whether there is a gfortran for the target. conda-forge's needs glibc."""
    return profile.libc.kind == "glibc" or os.sep in (profile.compiler.fortran or "")


def _fetch(context: Context, profile: Profile, compilers: Compilers) -> Path:
    """Return the prefix of a gfortran: if possible, of the same release as the C compiler."""
    platform, name = conda.platform(profile.arch), conda.name_for(_NAME, profile.arch)
    package, sysroot = f"gfortran_impl_{platform}", f"sysroot_{platform}={conda.OLDEST_GLIBC}"

    def install(spec: str, *bounds: str) -> Path:
        specs = [spec, sysroot]
        return conda.environment(context, name, specs, adjust=drop_built_in_rpath, bounds=bounds)

    if version := profile.compiler.fortran:
        return install(f"{package}={version}")
    is_gcc = compilers.family == "gcc" and compilers.prefix
    major = compilers.version.partition(".")[0] if is_gcc else DEFAULT_VERSIONS["gcc"]
    try:  # only link-time optimisation needs the C compiler's own release
        return install(f"{package}>={major}", f"{package}={major}")
    except conda.SolveError:
        return install(f"{package}>={major}")


def _check_installed(context: Context, compiler: Path, profile: Profile) -> Path:
    """Fail unless the user's gfortran compiles for the target, and note it as an input."""
    fix = "Correct 'fortran' under [compiler]."
    if not shutil.which(compiler):
        raise UnavailableError(f"The profile's Fortran compiler {compiler} is not a program.", fix)
    triple = process.run([compiler, "-dumpmachine"], timeout=60).tail(1)
    if not triple.startswith(profile.arch) or ("musl" in triple) != (profile.libc.kind == "musl"):
        target = f"{profile.libc.kind} on {profile.arch}"
        raise InputError(f"{compiler} compiles for '{triple}', not for {target}.", fix)
    version = process.run([compiler, "-dumpversion"]).tail(1)
    digest = fingerprint(file_digest(compiler))
    context.ledger.record([Input("profile", _NAME, _NAME, version, digest)])
    return compiler


def _build_files(folder: Path, depth: str) -> list[str]:
    """Return the text, without comments, of the build files at a depth such as "*/"."""
    files = (each for name in _BUILD_FILES for each in folder.glob(depth + name))
    return [re.sub("#.*", "", read_text(each)) for each in files if each.is_file()]
