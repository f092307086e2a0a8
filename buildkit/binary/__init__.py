"""Reading facts from ELF files, and from the wheels and jars that hold them. The audit judges."""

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
