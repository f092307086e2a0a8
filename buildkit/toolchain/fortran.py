"""Getting gfortran for the target."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest
from buildkit.core.ledger import Input
from buildkit.network import conda
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import DEFAULT_VERSIONS, Compilers, drop_built_in_rpath

_NAME = "gfortran"


@dataclass(frozen=True)
class Fortran:
    compiler: Path
    runtime_folder: Path
    """Has libgfortran, which is bundled."""
    flags: tuple[str, ...]
    prefix: Path | None = None
    """Set for one from conda-forge."""


def can_have_fortran(profile: Profile) -> bool:
    """conda-forge's libgfortran is linked with glibc."""
    return profile.libc.kind == "glibc" or os.sep in (profile.compiler.fortran or "")


def is_locked_out(context: Context, profile: Profile) -> bool:
    """Whether a lock file describes a build that had no Fortran."""
    ledger, name = context.ledger, conda.name_for(_NAME, profile.arch)
    return ledger.pinned is not None and not ledger.has_pins("conda", name)


def get_fortran(context: Context, profile: Profile, compilers: Compilers) -> Fortran:
    if not can_have_fortran(profile):
        raise InputError(
            f"The project needs Fortran, and buildkit has no Fortran compiler for the musl of "
            f"profile '{profile.name}'.",
            "Choose a profile for glibc. Or install a gfortran for musl, and set "
            'fortran = "PATH/x86_64-linux-musl-gfortran" under [compiler], in a profile that '
            "extends this one.",
        )
    flags = ["-fPIC", *([f"-march={profile.cpu}"] if profile.cpu else [])]
    if compilers.family == "clang":  # every language gets its -fuse-ld=lld
        flags.append(f"-B{compilers.cc.parent}")
    if os.sep in (wanted := profile.compiler.fortran or ""):
        compiler, prefix = _installed(context, Path(wanted), profile), None
    else:
        prefix = _fetch(context, profile, compilers)
        compiler = prefix / f"bin/{conda.triple(profile.arch)}-{_NAME}"
    runtime = Path(process.run([compiler, "-print-file-name=libgfortran.so"]).tail(1)).resolve()
    return Fortran(compiler, runtime.parent, tuple(flags), prefix)


def _fetch(context: Context, profile: Profile, compilers: Compilers) -> Path:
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
    except UnavailableError as error:
        if "Cannot solve" not in error.cause:
            raise
    return install(f"{package}>={major}")


def _installed(context: Context, compiler: Path, profile: Profile) -> Path:
    cure = "Correct 'fortran' under [compiler]."
    if not shutil.which(compiler):
        raise UnavailableError(f"The profile's Fortran compiler {compiler} is not a program.", cure)
    triple = process.run([compiler, "-dumpmachine"], timeout=60).tail(1)
    if not triple.startswith(profile.arch) or ("musl" in triple) != (profile.libc.kind == "musl"):
        target = f"{profile.libc.kind} on {profile.arch}"
        raise InputError(f"{compiler} compiles for '{triple}', not for {target}.", cure)
    version = process.run([compiler, "-dumpversion"]).tail(1)
    digest = fingerprint(file_digest(compiler))
    context.ledger.record([Input("profile", _NAME, _NAME, version, digest)])
    return compiler
