"""Which of a jar's libraries a JVM on the target would choose."""

from collections.abc import Sequence

from buildkit.audit.targets import Target
from buildkit.binary import Artifact, Binary


def binaries_for(jar: Artifact, target: Target) -> Sequence[Binary]:
    """With nothing for the target, what comes nearest, so that the findings say why."""
    same_cpu = [each for each in jar.binaries if each.elf.machine == target.arch]
    same_libc = [each for each in same_cpu if each.elf.libc in (None, target.libc)]
    return same_libc or same_cpu or jar.binaries
