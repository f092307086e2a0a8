"""What `bundle` needs to know of a library OS, and what all of them have in common."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from buildkit.core.errors import CheckFailedError
from buildkit.enclave.measure import Accounting, Peak
from buildkit.enclave.stage import Staged
from buildkit.sandbox.system import System
from buildkit.target.profile import Profile

# Every process gets these, in the simulation too.
STACK_MB, OPEN_FILES = 8, 1024


@dataclass(frozen=True)
class Resources:
    memory_mb: int
    threads: int


@dataclass(frozen=True)
class Image:
    name: str
    """Safe as a file's name and as an argument."""
    profile: Profile
    staged: Staged
    system: System
    """What it was tested on."""
    command: tuple[str, ...]
    environment: Mapping[str, str]
    resources: Resources
    host_variables: tuple[str, ...]
    """The names of those that the host may pass in."""
    debug: bool
    """Whether the host may read and change the enclave's memory."""


@dataclass(frozen=True)
class Start:
    argv: tuple[str, ...]
    folder: Path


class Tools(Protocol):
    def __call__(self, folder: Path, *command: str) -> None:
        """Run one of the LibOS's programs there, and raise if it fails."""


class LibOs(Protocol):
    title: str
    programs: tuple[str, ...]
    """What `--run` needs on PATH."""
    workdir: str
    """Where the simulation starts the script."""
    accounting: Accounting
    environment: Mapping[str, str]

    def check(self, profile: Profile, memory_mb: int | None) -> None:
        """Refuse what it cannot serve, before any work."""

    def fault_in_name(self, name: str) -> str:
        """Why its tools cannot take a file of this name, or nothing."""

    def fault_in_place(self, folder: Path) -> str:
        """Why they cannot work on a bundle that lies there, or nothing."""

    def as_shipped(self, profile: Profile) -> Profile:
        """What the image's packages can count on."""

    def resources(self, peak: Peak, headroom: float, memory_mb: int | None) -> Resources: ...

    def write(self, image: Image, folder: Path) -> None:
        """Write its own files, beside the staged tree."""

    def build(self, run: Tools, folder: Path, name: str, command: Sequence[str]) -> Start:
        """Make an enclave of the bundle in `folder`."""

    def by_hand(self, name: str, command: Sequence[str]) -> str:
        """The same for a shell in the bundle's folder, to the enclave's start."""


def with_headroom(figure: int, headroom: float, step: int) -> int:
    """The limits are part of the enclave's identity, so another run's peak must not move them."""
    return math.ceil(figure * headroom / step) * step


def too_little_memory(peak: Peak, memory_mb: int, least: int) -> CheckFailedError:
    return CheckFailedError(
        f"The script mapped {peak.mapped_mb} MB, which does not fit in --memory {memory_mb}.",
        f"Raise it to {least} or more, or leave it out. It went to: {peak.describe_parts()}.",
    )
