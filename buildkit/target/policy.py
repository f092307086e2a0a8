"""The CPU level and the libraries that a profile's target has, with every default filled in.

The build, the audit and the test all ask `target_policy`, so they cannot disagree on either.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from buildkit.core.versions import version_key
from buildkit.target.host import host_cpu_level
from buildkit.target.platforms import tag_policy
from buildkit.target.profile import CPU_LEVELS, CpuLevel, Profile

DEFAULT_CPU: CpuLevel = "x86-64-v2"
"""The level of a target whose profile has no `cpu`. RHEL 9 and NumPy's wheels need it too, and it
is the highest that still gets a manylinux or musllinux tag."""

PYTHON_LIBRARIES = frozenset({"libz.so.1"})
"""What comes with the Python that buildkit puts into a sandbox or a bundle, whatever the target
has. Another Python need not bring it, so the audit of a wheel by itself does not count on it."""


@dataclass(frozen=True)
class TargetPolicy:
    """What code may rely on when it runs on the target."""

    cpu: CpuLevel | None
    """The target's x86-64 level. Other architectures have no levels."""
    cpu_is_assumed: bool
    """Whether `cpu` is only the default, since the profile has none and is not this machine."""
    build_cpu: CpuLevel | None
    """The level that a build may compile for. It is `cpu`, except that a build for this machine
    stays within the default, because its wheel gets a tag that other machines accept."""
    libraries: frozenset[str]
    """The sonames of the target's shared libraries, beyond libc's own."""
    symbol_ceilings: Mapping[str, str]
    """The newest symbol version of the C++ runtime in each namespace, such as GLIBCXX: 3.4.19."""

    @property
    def libraries_with_python(self) -> frozenset[str]:
        """The sonames that load in a sandbox or a bundle, where the Python is buildkit's."""
        return self.libraries | PYTHON_LIBRARIES


def target_policy(profile: Profile) -> TargetPolicy:
    """Return what the profile says, and for the rest what manylinux or musllinux guarantees."""
    runtime = profile.runtime
    standard = tag_policy(profile.libc.kind, profile.arch, version_key(profile.libc.version))
    cpu = build_cpu = None
    if profile.arch == "x86_64":
        cpu = profile.cpu or (host_cpu_level() if profile.native else DEFAULT_CPU)
        build_cpu = profile.cpu or min(cpu, DEFAULT_CPU, key=CPU_LEVELS.index)
    baseline = standard.libraries if runtime.baseline == "manylinux" else frozenset()
    ceilings = {
        namespace: stated or max(standard.versions.get(namespace, ()), key=version_key, default="")
        for namespace, stated in runtime.by_namespace().items()
    }
    return TargetPolicy(
        cpu=cpu,
        cpu_is_assumed=not (profile.cpu or profile.native),
        build_cpu=build_cpu,
        libraries=baseline.union(runtime.libraries),
        symbol_ceilings={namespace: version for namespace, version in ceilings.items() if version},
    )
