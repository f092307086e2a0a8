"""The class `LibOs` for Occlum and Gramine, and warnings of Python calls that fail in them."""

import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from buildkit.bundle.measure import Accounting, Peak
from buildkit.bundle.production import Overlay, Production
from buildkit.bundle.stage import APP, Staged
from buildkit.core.errors import CheckFailedError
from buildkit.core.files import read_text
from buildkit.sandbox.system import System
from buildkit.target.profile import Limits, Profile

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
    production: Production


@dataclass(frozen=True)
class Program:
    """A program to start, such as a built enclave, and the folder to run it in."""

    argv: Sequence[str]
    folder: Path | str
    variables: Sequence[str] | None = None
    """The names of the variables that it inherits from the supervisor. None is for all."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """What a real enclave gets besides this machine's variables."""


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

    def read_overlay(self, file: Path) -> Overlay:
        """Return what the file adds to its configuration, or fail if that cannot be merged."""

    def check_production(self, asked: Production, variables: Mapping[str, str]) -> list[str]:
        """Fail on what it cannot do, and return warnings of what the user must still provide."""

    def installed_libc(self, profile: Profile) -> tuple[Path, str] | None:
        """Return the folder and version of a glibc that runs only under it, if that is here."""
        return None

    def fault_in_name(self, name: str) -> str:
        """Return why its tools cannot take a file of this name, or nothing."""
        return ""

    def fault_in_place(self, folder: Path) -> str:
        """Return why its tools cannot work on a bundle in that folder, or nothing."""
        return ""

    def as_shipped(self, profile: Profile) -> Profile:
        """Return the profile with the libc that the image will really have."""
        return profile

    def resources(self, peak: Peak, headroom: float, memory_mb: int | None) -> Resources:
        """Return the limits for an application that has used `peak`."""

    def write(self, image: EnclaveImage, folder: Path) -> None:
        """Write its own files, beside the staged tree."""

    def build(
        self, run: ToolRunner, folder: Path, name: str, command: Sequence[str], asked: Production
    ) -> Program:
        """Make an enclave of the bundle in `folder`, and return what starts it."""

    def for_trial(
        self, run: ToolRunner, start: Program, asked: Production, scratch: Path
    ) -> Program:
        """Return what starts the built enclave for `--run`. Its files go in `scratch`."""
        return start

    def by_hand(self, name: str, command: Sequence[str], asked: Production) -> str:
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


def absent_on(limits: Limits) -> list[str]:
    """Return the names of the facilities that the enclave lacks."""
    return [each["name"] for each in _cautions(limits)]


def cautions_for(app: Path, limits: Limits) -> Iterator[str]:
    """Yield a warning for each kind of call that fails in the enclave, where `app` first has it."""
    pending = _cautions(limits)
    for path in sorted(filter(Path.is_file, app.rglob("*.py"))):
        code = re.sub(r"(?m)(^|\s)#.*", r"\1", read_text(path))
        for each in list(pending):
            if found := re.search(rf"\b(?:{each['pattern']})\b", code):
                pending.remove(each)
                line = code.count("\n", 0, found.start()) + 1
                yield f"{APP}/{path.relative_to(app)}:{line}: {found[0]}: {each['consequence']}."


def _cautions(limits: Limits) -> list[dict[str, str]]:
    tables = tomllib.loads(read_text(Path(__file__).with_name("cautions.toml")))
    return [table for facility, table in tables.items() if limits.lacks(facility)]
