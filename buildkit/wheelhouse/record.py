"""wheelhouse.json: where each wheel came from. It is also the lock from which a set is remade."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import StringConstraints, TypeAdapter

from buildkit.audit import Finding
from buildkit.core.errors import InputError
from buildkit.core.files import read_text
from buildkit.core.ledger import Input
from buildkit.core.limits import parse_json
from buildkit.core.redaction import redact

RECORD_FORMAT = 1

Action = Literal["take", "repair", "build"]
# Files are sought and deleted by these, so neither may lead out of its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^(\w[^/\x00]*)?$")]
Digest = Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{64})?$")]


@dataclass(frozen=True)
class Origin:
    """The published wheel or the source. A folder or a repository has only its address."""

    address: str
    file: FileName = ""
    sha256: Digest = ""


@dataclass(frozen=True)
class PassedOver:
    version: str
    reason: str


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    """Empty in a plan, if only building the source can tell."""
    action: Action
    reason: str
    origin: Origin
    passed_over: PassedOver | None = None
    """The newest release that the requirements allow, if it is not this one."""
    required_by: tuple[str, ...] = ()
    wheel: FileName = ""
    """Empty until there is one."""
    sha256: Digest = ""
    requires: tuple[str, ...] = ()
    """Of a build, since its source may not have told them truly."""
    changes: tuple[str, ...] = ()
    """Of a repair."""
    inputs: tuple[Input, ...] = ()
    """All that went into a repair or a build."""
    error: str = ""
    accepted: tuple[str, ...] = ()
    """The faults of its build that an --allow option has let through."""

    @property
    def is_changeable(self) -> bool:
        """Whether its source may be another one by now."""
        return not self.origin.sha256

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


@dataclass(frozen=True)
class Wheelhouse:
    profile: str
    python: str
    request: tuple[str, ...]
    """Each requirement and option that shaped the set."""
    indexes: str
    """A fingerprint of the index settings."""
    packages: tuple[Package, ...]
    complete: bool = False
    findings: Mapping[str, tuple[Finding, ...]] = field(default_factory=dict)
    """The audit's, by the package's name."""
    test: str | None = None
    """Its summary, if it was run."""
    files: Mapping[FileName, Digest] = field(default_factory=dict)
    """What buildkit wrote beside the record."""
    folder: Path = Path()
    audited_by: str = field(default="", kw_only=True)
    """The version of buildkit whose audit these wheels have passed together."""
    fully_tested: bool = field(default=False, kw_only=True)
    """Whether the test had a sandbox and proved the CPU, so that no later run can do better."""

    @property
    def has_all_wheels(self) -> bool:
        return bool(self.packages) and all(it.version and it.wheel for it in self.packages)

    @property
    def is_audited(self) -> bool:
        """Whether it has passed this version's audit. Another version has other rules."""
        return self.audited_by == own_version()

    @property
    def wheels(self) -> list[Path]:
        return [self.folder / each.wheel for each in self.packages if each.wheel]

    @property
    def actions(self) -> Counter[Action]:
        return Counter(each.action for each in self.packages)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"folder": str(self.folder)}

    def as_text(self) -> str:
        """It holds no time and not its own place, so that its bytes stay the same."""
        fields = {key: value for key, value in self.to_json().items() if key != "folder"}
        record = {"schema": RECORD_FORMAT, "buildkit": own_version(), **fields}
        return redact(json.dumps(record, indent=1)) + "\n"


def own_version() -> str:
    return metadata.version("buildkit-ml")


def read_record(path: Path) -> Wheelhouse:
    try:
        fields = parse_json(read_text(path), path)
        if fields["schema"] > RECORD_FORMAT:
            raise InputError(f"{path} is newer than this buildkit reads.", "Upgrade buildkit.")
        return TypeAdapter(Wheelhouse).validate_python(fields | {"folder": path.parent})
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{path} is not the record of a wheelhouse.",
            "Use one that 'buildkit wheelhouse' wrote, or move it away.",
        ) from None
