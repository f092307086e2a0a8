"""The `LibOs` protocol, which Occlum and Gramine implement, and the values that it works on."""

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
    """An enclave's fixed limits."""

    memory_mb: int
    threads: int


@dataclass(frozen=True)
class EnclaveImage:
    """All that a LibOS needs to write an enclave's configuration."""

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
    """The command that starts a built enclave, and the folder to run it in."""

    argv: tuple[str, ...]
    folder: Path


class ToolRunner(Protocol):
    def __call__(self, folder: Path, *command: str) -> None:
        """Run one of the LibOS's programs there, and raise if it fails."""


class LibOs(Protocol):
    """A library OS: what it can take, how it is configured, and how its enclave is built."""

    title: str
    programs: tuple[str, ...]
    """What `--run` needs on PATH."""
    workdir: str
    """Where the simulation starts the script."""
    accounting: Accounting
    environment: Mapping[str, str]

    def check(self, profile: Profile, memory_mb: int | None) -> None:
        """Fail, before any work, on a profile or a memory limit that it does not support."""

    def fault_in_name(self, name: str) -> str:
        """Return why its tools cannot take a file of this name, or nothing."""

    def fault_in_place(self, folder: Path) -> str:
        """Return why its tools cannot work on a bundle in that folder, or nothing."""

    def as_shipped(self, profile: Profile) -> Profile:
        """Return the profile with the libc that the image will really have."""

    def resources(self, peak: Peak, headroom: float, memory_mb: int | None) -> Resources:
        """Return the limits for an application that has used `peak`."""

    def write(self, image: EnclaveImage, folder: Path) -> None:
        """Write its own files, beside the staged tree."""

    def build(self, run: ToolRunner, folder: Path, name: str, command: Sequence[str]) -> Start:
        """Make an enclave of the bundle in `folder`."""

    def by_hand(self, name: str, command: Sequence[str]) -> str:
        """Return a shell command that builds and starts the enclave from the bundle's folder."""


def with_headroom(figure: int, headroom: float, step: int) -> int:
    """Return the figure times the headroom, rounded up to a multiple of `step`.

    The limits are part of the enclave's identity, so another run's peak must not move them.
    """
    return math.ceil(figure * headroom / step) * step


def too_little_memory(peak: Peak, memory_mb: int, least: int) -> CheckFailedError:
    """Return the error for a --memory below what the script has used."""
    return CheckFailedError(
        f"The script mapped {peak.mapped_mb} MB, which does not fit in --memory {memory_mb}.",
        f"Raise it to {least} or more, or leave it out. It went to: {peak.describe_parts()}.",
    )
