"""The shared libraries that a profile promises beside libc."""

from dataclasses import dataclass
from pathlib import Path

from buildkit.core import conda
from buildkit.core.context import Context
from buildkit.targets.policy import policy_for
from buildkit.targets.profile import Arch, Profile
from buildkit.targets.versions import version_key

_STAND_IN_PACKAGES = ("libstdcxx", "libgcc", "libgomp", "libzlib", "libexpat")
# Python's zlib module loads this as soon as anything imports shutil, and numpy's older wheels need
# it. Leaving it out would only make a result depend on the order of imports.
_WITH_EVERY_PYTHON = "libz.so.1"


@dataclass(frozen=True)
class PromisedRuntime:
    sonames: tuple[str, ...]
    ceilings: dict[str, str]
    """The newest symbol version of each family, such as GLIBCXX."""


def promised_runtime(profile: Profile) -> PromisedRuntime:
    """What the profile says, and for the rest what manylinux guarantees with its glibc."""
    runtime = profile.runtime
    policy = policy_for("glibc", profile.arch, version_key(profile.libc.version))
    ceilings = {
        namespace: version or max(policy.versions[namespace], key=version_key)
        for namespace, version in runtime.by_namespace().items()
    }
    baseline = policy.libraries if runtime.baseline == "manylinux" else ()
    sonames = {*baseline, *runtime.libraries, _WITH_EVERY_PYTHON}
    return PromisedRuntime(tuple(sorted(sonames)), ceilings)


def stand_in_folder(context: Context, arch: Arch = "x86_64") -> Path:
    """conda-forge's builds of the commonest of them, for a sysroot that has only libc."""
    return conda.environment(context, "runtime-libraries", _STAND_IN_PACKAGES, arch=arch) / "lib"
