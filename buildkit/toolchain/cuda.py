"""Choosing a CUDA toolkit and its host compiler, or refusing with a combination that works.

Getting the CUDA toolkit.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest, text_if_readable
from buildkit.core.versions import version_key
from buildkit.cuda.gpus import Compute, parse_compute
from buildkit.cuda.releases import (
    RELEASES,
    CudaRelease,
    Driver,
    driver_for_ptx,
    driver_for_runtime,
    is_newer_than_known,
)
from buildkit.network import conda
from buildkit.target.profile import CompilerFamily, Profile
from buildkit.toolchain.compilers import CompilerChoice

_HOST_LIMITS = {
    "gcc": (r"#if __GNUC__ > (\d+)", 0),
    "clang": (r"#if \(__clang_major__ >= (\d+)\)", -1),
}
_NO_LIMIT = 999
_MAJORS_AHEAD = 2  # beyond that it is a slip, such as 129 for 12.9
# The oldest architecture, and the oldest release, that has each variant.
_VARIANTS = {"": (0, "0"), "a": (90, "12.0"), "f": (100, "12.9")}

_PACKAGES = ("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-cccl")
_BEHIND_NVCC = ("bin/nvcc", "bin/cudafe++", "bin/ptxas", "bin/fatbinary", "nvvm/bin/cicc")
_RUNS_ON_GLIBC = "2.28"  # the toolkit's own programs; what they compile runs on 2.17


@dataclass(frozen=True)
class CudaChoice:
    """An installed toolkit, or with no nvcc, the one to fetch from conda-forge."""

    release: CudaRelease
    compute: tuple[Compute, ...]
    nvcc: Path | None = None
    libraries: tuple[str, ...] = ()
    """conda-forge packages beyond the compiler and the runtime."""

    def __str__(self) -> str:
        return f"CUDA {self.release.version} from {self.nvcc or 'conda-forge'}"


@dataclass(frozen=True)
class _Demands:
    profile: Profile
    compute: tuple[Compute, ...]
    compiler: CompilerChoice
    oldest_compiler: str
    oldest_cuda: str

    def objection(self, release: CudaRelease) -> str | None:
        name, driver = f"CUDA {release.version}", self.profile.gpu.driver
        if lacking := [str(each) for each in self.compute if not _compiles(release, each)]:
            known = " ".join(f"{each // 10}.{each % 10}" for each in release.architectures)
            return f"{name} cannot compile for {', '.join(lacking)}; it has {known}."
        if version_key(release.version) < version_key(self.oldest_cuda):
            return f"{name} is too old for the recipe, which needs {self.oldest_cuda}."
        if (needed := _driver_for(release, self.compute)) and needed.rules_out(driver):
            return f"{name} needs {needed}, and the target has {driver}."
        family, newest = self.compiler.family, release.newest_compilers[self.compiler.family]
        if version_key(self.oldest_compiler)[0] > newest and not release.is_assumed:
            return f"{name} takes {family} up to {newest}, not {family} {self.oldest_compiler}."
        return None


def choose_cuda(
    context: Context,
    profile: Profile,
    compiler: CompilerChoice,
    *,
    accepted: Mapping[CompilerFamily, str] | None = None,
    oldest: str = "0",
    libraries: tuple[str, ...] = (),
) -> tuple[CudaChoice, CompilerChoice]:
    """Choose the toolkit and its host compiler, without downloading either.

    A compiler that the profile left open may become an older one.
    """
    _check_platform(profile)
    compute = parse_compute(profile.gpu.compute)
    recipes_oldest = (accepted or {}).get(compiler.family, "0")
    fixed = compiler.cxx or profile.compiler.version
    demands = _Demands(
        profile, compute, compiler, compiler.version if fixed else recipes_oldest, oldest
    )
    nvcc = _find_nvcc(Path(wanted)) if os.sep in (wanted := profile.gpu.cuda or "") else None
    candidates = [_describe(nvcc)] if nvcc else _releases(wanted)
    release = next((each for each in candidates if not demands.objection(each)), None)
    if release is None:
        able = [each for each in candidates if all(_compiles(each, c) for c in compute)]
        cause = demands.objection((able or candidates)[0])
        fix = f"{_cure(demands, recipes_oldest)}\nTo build for the CPU alone, pass --compute none."
        raise InputError(cause or "", fix)
    newest = release.newest_compilers[compiler.family]
    if version_key(demands.oldest_compiler)[0] <= newest < version_key(compiler.version)[0]:
        compiler = replace(compiler, version=str(newest))
    choice = CudaChoice(release, compute, nvcc, libraries)
    if doubt := _doubt(choice, profile.gpu.driver):
        context.warn(doubt)
    return choice, compiler


def _doubt(choice: CudaChoice, driver: str | None) -> str | None:
    """What could not be checked beforehand about a release that is newer than the table."""
    doubts, needed = [], _driver_for(choice.release, choice.compute)
    if choice.release.is_assumed:
        doubts.append("Whether nvcc takes these GPUs and this compiler will show when it compiles.")
    if needed and not needed.is_known:
        advice = f"; check in its release notes that {driver} will do" if driver else ""
        doubts.append(f"It needs {needed}{advice}.")
    newer = f"CUDA {choice.release.version} is newer than {RELEASES[-1].version}"
    return " ".join([f"{newer}, the last that buildkit knows.", *doubts]) if doubts else None


def _driver_for(release: CudaRelease, compute: tuple[Compute, ...]) -> Driver | None:
    """The driver itself compiles PTX, so it must then be as new as the toolkit."""
    with_ptx = any(each.ptx for each in compute)
    return (driver_for_ptx if with_ptx else driver_for_runtime)(release.version)


def _check_platform(profile: Profile) -> None:
    if profile.is_cross:
        raise InputError(
            f"CUDA builds are for glibc on x86_64, and profile '{profile.name}' is for "
            f"{profile.libc.kind} on {profile.arch}.",
            "Use a profile such as cuda12, or build for the CPU with --compute none.",
        )
    if not profile.gpu.compute:
        raise InputError(
            f"CUDA {profile.gpu.cuda} is asked for, but no GPU to compile for.",
            "Name the target's, as in --compute 8.6 or --compute A100.",
        )


def _compiles(release: CudaRelease, compute: Compute) -> bool:
    number, (first, since) = compute.major * 10 + compute.minor, _VARIANTS[compute.variant]
    has_variant = number >= first and version_key(release.version) >= version_key(since)
    # A newer release may add GPUs, even between others (10.7), but brings back no dropped one.
    may_be_new = release.is_assumed and number > max(_numbers_dropped_by(release))
    return (number in release.architectures or may_be_new) and has_variant


def _numbers_dropped_by(release: CudaRelease) -> set[int]:
    return {number for each in RELEASES for number in each.architectures} - {*release.architectures}


def _releases(wanted: str = "") -> list[CudaRelease]:
    """Best first: an older major release runs on more drivers, and its last minor has most GPUs."""
    prefix = version_key(wanted)[:2] if wanted else ()
    last = RELEASES[-1]
    if (
        wanted
        and is_newer_than_known(wanted)
        and prefix[0] <= version_key(last.version)[0] + _MAJORS_AHEAD
    ):
        major, minor = (*prefix, 0)[:2]
        return [replace(last, version=f"{major}.{minor}", is_assumed=True)]
    found = [each for each in RELEASES if version_key(each.version)[: len(prefix)] == prefix]
    if not found:
        raise InputError(
            f"buildkit cannot fetch CUDA {wanted}.",
            f"Choose one of {', '.join(each.version for each in RELEASES)} or a later release, or "
            "give the path of an installed toolkit.",
        )
    return sorted(found, key=lambda each: (key := version_key(each.version))[0] * 100 - key[1])


def _cure(demands: _Demands, recipes_oldest: str) -> str:
    gpu = demands.profile.gpu
    any_compiler = replace(demands, oldest_compiler=recipes_oldest)
    driverless = demands.profile.model_copy(update={"gpu": gpu.model_copy(update={"driver": None})})
    for loosened in (demands, any_compiler, replace(any_compiler, profile=driverless)):
        for release in (each for each in _releases() if not loosened.objection(each)):
            family, changes = demands.compiler.family, [f"--cuda {release.version}"]
            if version_key(demands.oldest_compiler)[0] > release.newest_compilers[family]:
                changes.append(f"{family} {release.newest_compilers[family]} under [compiler]")
            if (needed := _driver_for(release, demands.compute)) and needed.rules_out(gpu.driver):
                changes.append(f"driver {needed.branch} on the target")
            return f"This works: {', with '.join(changes)}."
    served = [each for each in demands.compute if any(_compiles(r, each) for r in RELEASES)]
    if served == list(demands.compute):
        return "No one release serves all these GPUs. Build for the old and the new apart."
    return (
        "No release that buildkit knows serves that GPU. Name a newer one with --cuda VERSION, "
        "or give an installed toolkit with --cuda PATH."
    )


def _find_nvcc(path: Path) -> Path:
    for nvcc in (path / "bin/nvcc", path / "nvcc", path):
        if nvcc.is_file() and os.access(nvcc, os.X_OK):
            return nvcc.resolve()
    raise UnavailableError(
        f"There is no nvcc in {path}.",
        "Give the toolkit's folder, such as /usr/local/cuda, or a version to fetch, such as 12.9.",
    )


def _describe(nvcc: Path) -> CudaRelease:
    said = process.run([nvcc, "--version"], timeout=60)
    version = re.search(r"release (\d+\.\d+)", said.output)
    codes = re.findall(r"sm_(\d+)", process.run([nvcc, "--list-gpu-code"], timeout=60).output)
    if not (version and codes):
        raise UnavailableError(
            f"{nvcc} does not work as the nvcc of CUDA 11.1 or later.\n{said.tail(3)}".strip(),
            "Give another toolkit, or a version to fetch, such as 12.9.",
        )
    text = text_if_readable(target_folder(nvcc) / "include/crt/host_config.h")
    newest = {
        family: int(limit[1]) + offset if (limit := re.search(pattern, text)) else _NO_LIMIT
        for family, (pattern, offset) in _HOST_LIMITS.items()
    }
    return CudaRelease(version[1], tuple(sorted(set(map(int, codes)))), newest)


def target_folder(nvcc: Path) -> Path:
    """Where a toolkit keeps its headers and libraries."""
    root = nvcc.parents[1]
    nested = root / "targets/x86_64-linux"
    return nested if (nested / "include").is_dir() else root


@dataclass(frozen=True)
class Cuda:
    version: str
    nvcc: Path
    compute: tuple[Compute, ...]
    identity: str
    """Changes with the toolkit's files, and not with its place."""
    prefix: Path | None = None
    """Set for one from conda-forge."""

    @property
    def root(self) -> Path:
        return self.nvcc.parents[1]

    @property
    def target(self) -> Path:
        return target_folder(self.nvcc)

    @property
    def library_folders(self) -> list[Path]:
        return [each for name in ("lib", "lib64") if (each := self.target / name).is_dir()]

    @property
    def cmake_architectures(self) -> str:
        return ";".join(each.cmake for each in self.compute)


def get_cuda(context: Context, choice: CudaChoice) -> Cuda:
    version = choice.release.version
    if choice.nvcc:
        programs = [choice.nvcc, *(choice.nvcc.parents[1] / name for name in _BEHIND_NVCC)]
        identity = fingerprint([file_digest(each) for each in programs if each.is_file()])
        return Cuda(version, choice.nvcc, choice.compute, identity)
    specs = [f"cuda-version={version}", *_PACKAGES, *choice.libraries]
    name = "-".join(["cuda", version, *choice.libraries])
    prefix = conda.environment(context, name, specs, glibc=_RUNS_ON_GLIBC)
    identity = fingerprint(cache.inputs_of(prefix))
    return Cuda(version, prefix / "bin/nvcc", choice.compute, identity, prefix)
