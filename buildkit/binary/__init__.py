"""Facts about binaries and the archives that hold them, with no judgement."""

from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.elf import read_elf
from buildkit.binary.elf_layout import DamagedElfError
from buildkit.binary.facts import CudaFacts, ElfFacts
from buildkit.binary.read import read_artifact, wheel_binaries

__all__ = [
    "Artifact",
    "Binary",
    "CudaFacts",
    "DamagedElfError",
    "ElfFacts",
    "read_artifact",
    "read_elf",
    "wheel_binaries",
]
