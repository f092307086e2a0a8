"""What is needed to start one program in isolation, of whichever kind."""

from dataclasses import dataclass
from pathlib import Path

from buildkit.sandbox.system import System
from buildkit.targets.profile import Limits


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    """Its first item is the program's full path, as the program itself will see it."""
    environment: dict[str, str]
    system: System
    limits: Limits
    prefix: Path
    """The Python, with the packages installed."""
    temporary: Path
    workdir: Path
    workdir_inside: str
    filter_fd: int | None
    emulator: Path | None
    """qemu, for another CPU."""
    cpuinfo: Path | None = None
    """What the emulated CPU's /proc/cpuinfo would say."""
    kernel_files: Path | None = None
    """Copies of those files of /sys and /proc that the limits cut down."""
