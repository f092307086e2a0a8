"""The result of an audit, and its JSON form."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from buildkit.audit.findings import Finding
from buildkit.audit.gpus import lowest_driver
from buildkit.binary.artifact import Binary
from buildkit.binary.loader import Load
from buildkit.core.errors import CheckFailedError
from buildkit.core.versions import newest_version

SCHEMA = 1


@dataclass(frozen=True)
class ArtifactReport:
    """The result for one wheel, jar, folder or ELF file."""

    path: Path
    targets: tuple[str, ...]
    """The tags or the profile that it was audited against."""
    tag: str | None
    """The most widely usable platform tag that it satisfies. None for a mix of platforms."""
    runs_on: tuple[str, ...]
    """The well-known distributions that can load it."""
    binaries: tuple[Binary, ...]
    findings: tuple[Finding, ...]
    loads: tuple[Load, ...]
    unmet: frozenset[tuple[Binary, str]] = frozenset()
    """Each binary's needed libraries that nothing provides."""
    numpy: str | None = None
    """The NumPy releases that its binaries can work with, as a version specifier such as "<2".

    Empty if they show no limit, and None if none of them uses NumPy's ABI.
    """

    @property
    def errors(self) -> list[Finding]:
        return [each for each in self.findings if each.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [each for each in self.findings if each.severity == "warning"]

    @property
    def ok(self) -> bool:
        return not self.errors

    @property
    def driver(self) -> str | None:
        """The oldest NVIDIA driver on which all binaries can use a GPU, if they show it."""
        return lowest_driver(binary.elf for binary in self.binaries)

    def passes(self, *, strict: bool) -> bool:
        """Whether it has no errors, and with `strict` no warnings either."""
        return self.ok and not (strict and self.warnings)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "ok": self.ok,
            "targets": list(self.targets),
            "tag": self.tag,
            "runs_on": list(self.runs_on),
            "driver": self.driver,
            "numpy": self.numpy,
            "binaries": [_describe(binary) for binary in self.binaries],
            "findings": [each.to_json() for each in self.findings],
        }


@dataclass(frozen=True)
class Report:
    """The result of an audit, with an entry for each input."""

    artifacts: tuple[ArtifactReport, ...]

    @property
    def ok(self) -> bool:
        """Whether there are no errors. There may be warnings."""
        return all(artifact.ok for artifact in self.artifacts)

    def raise_errors(self, cause: str, fix: str) -> None:
        """If there are errors, fail with `cause` and then each of them."""
        if errors := [str(error) for artifact in self.artifacts for error in artifact.errors]:
            raise CheckFailedError("\n".join([cause, *errors]), fix)

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "artifacts": [each.to_json() for each in self.artifacts]}


def _describe(binary: Binary) -> dict[str, Any]:
    """Return the JSON entry for one binary."""
    elf = binary.elf
    return {
        "path": binary.path,
        "kind": elf.kind,
        "machine": elf.machine,
        "cpu_level": f"x86-64-v{elf.isa_level}" if elf.isa_level else None,
        "libc": elf.libc,
        "interpreter": elf.interpreter,
        "soname": elf.soname,
        "needed": list(elf.needed),
        "rpath": list(elf.rpath),
        "runpath": list(elf.runpath),
        "glibc": newest_version("GLIBC", (need.version for need in elf.version_needs)),
        "numpy": elf.numpy and asdict(elf.numpy),
        "cuda": elf.cuda
        and {
            "sass": list(elf.cuda.sass),
            "ptx": list(elf.cuda.ptx),
            "toolkit": elf.cuda.toolkit,
            "driver": lowest_driver([elf]),
        },
    }
