"""What the user asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.targets.profile import ProfileRef


@dataclass(frozen=True)
class Settings:
    source: str | Path
    profile: ProfileRef = "host"
    tree: Path | None = None
    python: str | None = None
    jobs: int | None = None
    defines: Mapping[str, str] | None = None
    test: bool = True
    library_dirs: Sequence[Path] = ()
    provided: Sequence[str] = ()
    requirements: Sequence[str] = ()
    tuning: bool = True
    lock: Path | None = None
    verify_reproducible: bool = False
    compiler_cache: str | None = None
    conan_remote: str | None = None
    distcc: str | None = None
    compute: str | None = None
    cuda: str | Path | None = None
    features: Sequence[str] = ()
    as_library: bool = False
