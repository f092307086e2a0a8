"""The settings of `bundle`: its options, and the arguments of `bundle_wheels`.

`--help` reads this module, so it imports nothing heavy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from buildkit.builder.settings import OPTIONS, RUN_OPTIONS
from buildkit.core.options import options_of, setting, setting_like
from buildkit.wheelhouse.settings import WheelhouseSettings

if TYPE_CHECKING:
    from buildkit.target.profile import ProfileRef

_OF_WHEELHOUSE = options_of(WheelhouseSettings)
ENTRY_POINTS = ("script", "module", "console_script", "handler")
"""The settings that say what starts. A bundle has at most one."""


@dataclass(frozen=True)
class BundleSettings:
    """What the user asks of a bundle."""

    wheels: Sequence[Path | str] = setting(
        (), "[WHEEL...]", "Wheels to install, or a wheelhouse.", kind=Path, collect=tuple
    )
    profile: "ProfileRef | None" = setting_like(
        OPTIONS["profile"], help="The target. Default: occlum, or what suits --as."
    )
    _: KW_ONLY
    output: Path | str = setting_like(RUN_OPTIONS["output"], "dist")
    archive: str | None = setting(None, "--as tar|oci|lambda", "Also write it as one file.")
    base: Path | None = setting(
        None, "--base FILE", "With --as oci: a saved image to build on.", kind=Path
    )
    script: Path | None = setting(None, "--script FILE", "The application.", kind=Path)
    module: str | None = setting(None, "--module NAME", "Start this module, as python -m does.")
    console_script: str | None = setting(
        None, "--console-script NAME", "Start this command of a package."
    )
    handler: str | None = setting(
        None, "--handler MODULE.FUNCTION", "With --as lambda: the function to call."
    )
    event: Path | None = setting(
        None, "--event FILE", "With --as lambda: the JSON for the test's call.", kind=Path
    )
    arguments: Sequence[str] = setting(
        (), "--arg ARG", "An argument for the script.", collect=tuple
    )
    environment: Mapping[str, str] | None = setting_like(
        OPTIONS["environment"], help="Set this for the application."
    )
    host_variables: Sequence[str] = setting(
        (), "--host-env NAME", "Let the host pass this in.", collect=tuple
    )
    encrypted: Sequence[str] = setting(
        (), "--encrypted PATH", "In an enclave: mount this folder encrypted.", collect=tuple
    )
    attest: bool = setting(False, "--attest", "In an enclave: turn on remote attestation.")
    overlay: Path | None = setting(
        None, "--overlay FILE", "Merge this into the enclave's configuration.", kind=Path
    )
    test: bool = setting_like(OPTIONS["test"], True)
    test_command: str | None = setting(
        None, "--test-command CMD", "For a service: run this beside it, and then stop it."
    )
    timeout: float | None = setting(
        None, "--timeout SECONDS", "The limit for each run. Default: an hour.", kind=float
    )
    includes: Sequence[Path] = setting(
        (), "--include PATH", "Copy this into /app.", kind=Path, collect=tuple
    )
    excludes: Sequence[str] = setting(
        (), "--exclude GLOB", "Leave out the files and folders that match.", collect=tuple
    )
    requirements: Sequence[str] = setting(
        (), "--with WHEEL|REQ", "Install this too.", collect=tuple
    )
    requirement_files: Sequence[str | Path] = setting_like(_OF_WHEELHOUSE["requirement_files"], ())
    backport: bool = setting_like(_OF_WHEELHOUSE["backport"], True)
    recipes: Sequence[Path] = setting_like(_OF_WHEELHOUSE["recipes"], ())
    python: str | None = setting(None, "--python VERSION", "Default: what the wheels allow.")
    threads: int | None = setting(
        None, "--threads N", "The cap for OpenMP and OpenBLAS.", kind=int, minimum=1
    )
    headroom: float = setting(
        2, "--headroom FACTOR", "The limits, over the measured peak.", kind=float
    )
    memory_mb: int | None = setting(
        None, "--memory MB", "Use this memory limit instead.", kind=int, minimum=1
    )
    like: Path | None = setting(
        None, "--like FILE", "Use exactly what this bundle.json pins.", kind=Path
    )
    upgrade: bool = setting_like(_OF_WHEELHOUSE["upgrade"], False)
    upgrade_packages: Sequence[str] = setting_like(_OF_WHEELHOUSE["upgrade_packages"], ())
    debug: bool = setting(False, "--debug", "Let a debugger, and so the host, read its memory.")
    dry_run: bool = setting_like(_OF_WHEELHOUSE["dry_run"], False)

    @property
    def has_entry_point(self) -> bool:
        """Whether the user has said what to start."""
        return bool(self.script or self.module or self.console_script)

    @property
    def is_exact(self) -> bool:
        """Whether the pins of --like bind, as they do unless an upgrade is asked for."""
        return bool(self.like) and not (self.upgrade or self.upgrade_packages)
