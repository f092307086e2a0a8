"""Choose a CUDA toolkit and its host compiler, and fetch the toolkit or use an installed one."""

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
from buildkit.cuda.releases import CudaRelease, is_newer_than_known, known_releases
from buildkit.network import conda
from buildkit.target.profile import CompilerFamily, Profile
from buildkit.toolchain.compilers import CompilerChoice

# How host_config.h states the newest host compiler, and what to add to the number there.
_HOST_LIMITS = {
    "gcc": (r"#if __GNUC__ > (\d+)", 0),
    "clang": (r"#if \(__clang_major__ >= (\d+)\)", -1),
}
_NO_LIMIT = 999
_MAJORS_AHEAD = 2  # beyond that it is a typo, such as 129 for 12.9

_PACKAGES = ("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-cccl")
_BEHIND_NVCC = ("bin/nvcc", "bin/cudafe++", "bin/ptxas", "bin/fatbinary", "nvvm/bin/cicc")
_RUNS_ON_GLIBC = "2.28"  # the toolkit's own programs; what they compile runs on 2.17


@dataclass(frozen=True)
class CudaChoice:
    """The toolkit that a build will use: an installed one, or with no nvcc, conda-forge's."""

    release: CudaRelease
    compute: tuple[Compute, ...]
    nvcc: Path | None = None
    libraries: tuple[str, ...] = ()
    """conda-forge packages beyond the compiler and the runtime."""

    def __str__(self) -> str:
        return f"CUDA {self.release.version} from {self.nvcc or 'conda-forge'}"


@dataclass(frozen=True)
class Cuda:
    """A CUDA toolkit that is ready to run, and the GPUs to compile for."""

    version: str
    nvcc: Path
    compute: tuple[Compute, ...]
    identity: str
    """Changes with the toolkit's files, and not with its place."""
    prefix: Path | None = None
    """Its conda prefix, if it comes from conda-forge."""

    @property
    def root(self) -> Path:
        return self.nvcc.parents[1]

    @property
    def target(self) -> Path:
        """The folder with the toolkit's headers and libraries."""
        return _target_folder(self.nvcc)

    @property
    def library_folders(self) -> list[Path]:
        return [each for name in ("lib", "lib64") if (each := self.target / name).is_dir()]

    @property
    def cmake_architectures(self) -> str:
        return ";".join(each.cmake for each in self.compute)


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

    A compiler that the profile left open may become an older one. If no release will do, the error
    names a combination that works.
    """
    _check_platform(profile)
    compute = parse_compute(profile.gpu.compute)
    recipes_oldest = (accepted or {}).get(compiler.family, "0")
    fixed = compiler.cxx or profile.compiler.version
    requirements = _Requirements(
        profile, compute, compiler, compiler.version if fixed else recipes_oldest, oldest
    )
    nvcc = _find_nvcc(Path(wanted)) if os.sep in (wanted := profile.gpu.cuda or "") else None
    candidates = [_release_of(nvcc)] if nvcc else _releases(wanted)
    release = next((each for each in candidates if not requirements.conflict(each)), None)
    if release is None:
        able = [each for each in candidates if all(each.compiles(c) for c in compute)]
        cause = requirements.conflict((able or candidates)[0])
        fix = _suggest_combination(requirements, recipes_oldest)
        raise InputError(cause or "", f"{fix}\nTo build for the CPU alone, pass --compute none.")
    newest = release.newest_compilers[compiler.family]
    if version_key(requirements.oldest_compiler)[0] <= newest < version_key(compiler.version)[0]:
        compiler = replace(compiler, version=str(newest))
    choice = CudaChoice(release, compute, nvcc, libraries)
    if warning := _unknown_release_warning(choice, profile.gpu.driver):
        context.warn(warning)
    return choice, compiler


def get_cuda(context: Context, choice: CudaChoice) -> Cuda:
    """Return the chosen toolkit, and fetch it if need be."""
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


@dataclass(frozen=True)
class _Requirements:
    """What the GPUs, the driver, the host compiler and the recipe require of a release."""

    profile: Profile
    compute: tuple[Compute, ...]
    compiler: CompilerChoice
    oldest_compiler: str
    oldest_cuda: str

    def conflict(self, release: CudaRelease) -> str | None:
        """Return a sentence that says why the release will not do, or None if it will."""
        name, driver = f"CUDA {release.version}", self.profile.gpu.driver
        if lacking := [str(each) for each in self.compute if not release.compiles(each)]:
            known = " ".join(f"{each // 10}.{each % 10}" for each in release.architectures)
            return f"{name} cannot compile for {', '.join(lacking)}; it has {known}."
        if version_key(release.version) < version_key(self.oldest_cuda):
            return f"{name} is too old for the recipe, which needs {self.oldest_cuda}."
        if (needed := release.driver_for(self.compute)) and needed.rules_out(driver):
            return f"{name} needs {needed}, and the target has {driver}."
        family, newest = self.compiler.family, release.newest_compilers[self.compiler.family]
        if version_key(self.oldest_compiler)[0] > newest and not release.is_assumed:
            return f"{name} takes {family} up to {newest}, not {family} {self.oldest_compiler}."
        return None


def _releases(wanted: str = "") -> list[CudaRelease]:
    """Return the releases that match a version such as "12" or "12.9", best first.

    An older major release runs on more drivers, and its last minor release has the most GPUs.
    """
    prefix = version_key(wanted)[:2] if wanted else ()
    last = known_releases()[-1]
    if is_newer_than_known(wanted) and prefix[0] <= version_key(last.version)[0] + _MAJORS_AHEAD:
        major, minor = (*prefix, 0)[:2]
        return [replace(last, version=f"{major}.{minor}", is_assumed=True)]
    found = [it for it in known_releases() if version_key(it.version)[: len(prefix)] == prefix]
    if not found:
        versions = ", ".join(each.version for each in known_releases())
        raise InputError(
            f"buildkit cannot fetch CUDA {wanted}.",
            f"Choose one of {versions} or a later release, or "
            "give the path of an installed toolkit.",
        )
    return sorted(found, key=lambda each: (key := version_key(each.version))[0] * 100 - key[1])


def _suggest_combination(requirements: _Requirements, recipes_oldest: str) -> str:
    """Return the smallest change of toolkit, compiler and driver that would work."""
    gpu = requirements.profile.gpu
    any_compiler = replace(requirements, oldest_compiler=recipes_oldest)
    driverless = requirements.profile.model_copy(
        update={"gpu": gpu.model_copy(update={"driver": None})}
    )
    for loosened in (requirements, any_compiler, replace(any_compiler, profile=driverless)):
        for release in (each for each in _releases() if not loosened.conflict(each)):
            family, changes = requirements.compiler.family, [f"--cuda {release.version}"]
            if version_key(requirements.oldest_compiler)[0] > release.newest_compilers[family]:
                changes.append(f"{family} {release.newest_compilers[family]} under [compiler]")
            needed = release.driver_for(requirements.compute)
            if needed and needed.rules_out(gpu.driver):
                changes.append(f"driver {needed.branch} on the target")
            return f"This works: {', with '.join(changes)}."
    if all(any(it.compiles(each) for it in known_releases()) for each in requirements.compute):
        return "No one release supports all these GPUs. Build for the old and the new apart."
    return (
        "No release that buildkit knows supports that GPU. Name a newer one with --cuda VERSION, "
        "or give an installed toolkit with --cuda PATH."
    )


def _unknown_release_warning(choice: CudaChoice, driver: str | None) -> str | None:
    """Return what cannot be checked about a release that is newer than the table."""
    doubts, needed = [], choice.release.driver_for(choice.compute)
    if choice.release.is_assumed:
        doubts.append("Whether nvcc takes these GPUs and this compiler will show when it compiles.")
    if needed and not needed.is_known:
        advice = f"; check in its release notes that {driver} will do" if driver else ""
        doubts.append(f"It needs {needed}{advice}.")
    newer = f"CUDA {choice.release.version} is newer than {known_releases()[-1].version}"
    return " ".join([f"{newer}, the last that buildkit knows.", *doubts]) if doubts else None


def _find_nvcc(path: Path) -> Path:
    for nvcc in (path / "bin/nvcc", path / "nvcc", path):
        if nvcc.is_file() and os.access(nvcc, os.X_OK):
            return nvcc.resolve()
    raise UnavailableError(
        f"There is no nvcc in {path}.",
        "Give the toolkit's folder, such as /usr/local/cuda, or a version to fetch, such as 12.9.",
    )


def _release_of(nvcc: Path) -> CudaRelease:
    """Ask an installed toolkit for its version, architectures and newest host compilers."""
    said = process.run([nvcc, "--version"], timeout=60)
    version = re.search(r"release (\d+\.\d+)", said.output)
    codes = re.findall(r"sm_(\d+)", process.run([nvcc, "--list-gpu-code"], timeout=60).output)
    if not (version and codes):
        raise UnavailableError(
            f"{nvcc} does not work as the nvcc of CUDA 11.1 or later.\n{said.tail(3)}".strip(),
            "Give another toolkit, or a version to fetch, such as 12.9.",
        )
    text = text_if_readable(_target_folder(nvcc) / "include/crt/host_config.h")
    newest = {
        family: int(limit[1]) + offset if (limit := re.search(pattern, text)) else _NO_LIMIT
        for family, (pattern, offset) in _HOST_LIMITS.items()
    }
    return CudaRelease(version[1], tuple(sorted(set(map(int, codes)))), newest)


def _target_folder(nvcc: Path) -> Path:
    """Return the folder in which a toolkit keeps its headers and libraries."""
    root = nvcc.parents[1]
    nested = root / "targets/x86_64-linux"
    return nested if (nested / "include").is_dir() else root
