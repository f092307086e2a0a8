"""The GPU code in one binary."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Release = tuple[int, int]

ZSTD_SINCE = (12, 4)
"""Older toolkits cannot compress with Zstandard, and older drivers cannot unpack it."""


@dataclass(frozen=True, order=True)
class DeviceCode:
    """One cubin, or one piece of PTX."""

    kind: Literal["sass", "ptx"]
    architecture: int
    """86 for sm_86."""
    variant: str = ""
    """`a` for features of this one chip, `f` for those of its family."""
    toolkit: Release = (0, 0)
    """The oldest CUDA release that can have written it."""
    is_zstd: bool = False

    @property
    def name(self) -> str:
        return f"sm_{self.architecture}{self.variant}"


@dataclass(frozen=True)
class CudaFacts:
    sass: tuple[str, ...]
    """The architectures of its machine code, oldest first, such as sm_86 and sm_90a."""
    ptx: tuple[str, ...]
    toolkit: str | None = None
    """The oldest CUDA release that can have built it. Most binaries show the very one."""
    unreadable: str | None = None
    """Why the lists may be incomplete."""
    fatbins: Mapping[frozenset[DeviceCode], int] = field(
        default_factory=dict, repr=False, hash=False
    )
    """How many fatbins hold each choice of code. The driver takes one from each fatbin."""
    relocatable_ptx: frozenset[DeviceCode] = field(default=frozenset(), repr=False)
    """What the driver compiles and links anew when the linked machine code does not fit."""

    def __str__(self) -> str:
        kinds = (("machine code", self.sass), ("PTX", self.ptx))
        return " and ".join(f"{kind} for {' '.join(names)}" for kind, names in kinds if names)

    @property
    def code(self) -> frozenset[DeviceCode]:
        """All that the driver has to choose from."""
        return self.relocatable_ptx.union(*self.fatbins)
