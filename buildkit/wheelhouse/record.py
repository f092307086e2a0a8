"""The model of wheelhouse.json, which says where each wheel came from and is the set's lock."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import StringConstraints, TypeAdapter

from buildkit.audit import Finding
from buildkit.core.ledger import Input
from buildkit.records.formats import WHEELHOUSE, JsonModel, buildkit_version
from buildkit.records.migrate import upgrade_wheelhouse

Action = Literal["take", "repair", "backport", "build"]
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
    """A newer release that was not chosen, and why."""

    version: str
    reason: str


@dataclass(frozen=True)
class Package:
    """One distribution of the set, and how its wheel is obtained."""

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
    """The requirements that no index can tell: all of a built wheel's, and what a backport adds."""
    changes: tuple[str, ...] = ()
    """What a repair or a backport did, in words."""
    inputs: tuple[Input, ...] = ()
    """All that went into a repair, a backport or a build."""
    error: str = ""
    accepted: tuple[str, ...] = ()
    """The faults of its build that an --allow option has let through."""
    bundled: tuple[str, ...] = ()
    """The libraries that a repair copied in, by their paths in the wheel."""
    changed: tuple[str, ...] = ()
    """The published wheel's binaries that were rewritten, by their paths in it."""
    released: str = ""
    """The day on which its file was published, as 2024-01-31, if the index says."""
    size: int = 0
    """The bytes of the published file, if known."""
    downloaded: bool = True
    """False in a plan if its file is not on this machine yet."""
    audited: bool = True
    """False in a plan if its published wheel could not be audited without a download."""

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


@dataclass(frozen=True)
class Wheelhouse(JsonModel):
    """A set of wheels for one target, as planned or as made."""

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
        return self.audited_by == buildkit_version()

    @property
    def wheels(self) -> list[Path]:
        return [self.folder / each.wheel for each in self.packages if each.wheel]

    @property
    def actions(self) -> Counter[Action]:
        return Counter(each.action for each in self.packages)

    def as_text(self) -> str:
        """Return wheelhouse.json. It has no time and no `folder`, so its bytes stay the same."""
        fields = {key: value for key, value in self.to_json().items() if key != "folder"}
        return WHEELHOUSE.dumps({"buildkit": buildkit_version(), **fields})


def read_record(path: Path) -> Wheelhouse:
    """Read a wheelhouse.json of this or an earlier release."""

    def parse(stored: dict[str, Any]) -> Wheelhouse:
        fields = upgrade_wheelhouse(stored) | {"folder": path.parent}
        return TypeAdapter(Wheelhouse).validate_python(fields)

    return WHEELHOUSE.read(path, parse)
