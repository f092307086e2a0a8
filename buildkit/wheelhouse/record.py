"""The model of wheelhouse.json, which says where each wheel came from and is the set's lock."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.utils import parse_wheel_filename
from packaging.version import Version
from pydantic import StringConstraints, TypeAdapter

from buildkit.audit import Finding
from buildkit.core.errors import BuildkitError
from buildkit.core.ledger import Input
from buildkit.records.formats import WHEELHOUSE, WHEELHOUSES, JsonModel, buildkit_version
from buildkit.records.lockfile import Change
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
    failed: tuple[PassedOver, ...] = ()
    """The releases that were tried before this one, and failed their check on the target."""

    @property
    def is_local(self) -> bool:
        """Whether it is built from a folder, which the user's own version control pins."""
        return self.action == "build" and not (self.origin.file or self.is_from_repository)

    @property
    def is_from_repository(self) -> bool:
        return not self.origin.file and "://" in self.origin.address

    @property
    def commit(self) -> Input | None:
        """The pin of the commit that it was built from, if it comes from a repository."""
        sources = (pin for pin in self.inputs if pin.kind == "source" and pin.group == pin.name)
        return next(sources, None) if self.is_from_repository else None

    def dependencies(self, packages: Sequence["Package"]) -> list["Package"]:
        """Return the others among `packages` that it requires, directly or not."""
        found = [self]
        for parent in found:  # which grows meanwhile
            found += [it for it in packages if parent.name in it.required_by and it not in found]
        return [each for each in found if each.name != self.name]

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
    changes: tuple[Change, ...] = field(default=(), kw_only=True, compare=False)
    """How this run's releases differ from the earlier ones, if there were any."""
    why: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    """The lines that explain the release of the package that --why names."""

    @property
    def versions(self) -> dict[str, str]:
        """Each package's version, where that is known."""
        return {each.name: each.version for each in self.packages if each.version}

    @property
    def builds(self) -> set[str]:
        """The names of the packages that are built."""
        return {each.name for each in self.packages if each.action == "build"}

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

    def untested(self) -> "Wheelhouse":
        """Return the set without what an earlier run has recorded of its test and its folder."""
        return replace(self, complete=False, test=None, fully_tested=False, files={})

    def stored_fields(self) -> dict[str, Any]:
        """Return what a file keeps of it. That has no time and no folder, so its bytes stay put."""
        fields = self.to_json()
        return {key: fields[key] for key in fields if key not in ("folder", "changes", "why")}

    def as_text(self) -> str:
        """Return its wheelhouse.json."""
        return WHEELHOUSE.dumps({"buildkit": buildkit_version(), **self.stored_fields()})


@dataclass(frozen=True)
class Wheelhouses(JsonModel):
    """The sets of several targets. Each goes by the name of its folder."""

    JSON_FIELDS = ("targets", "differences", "errors")

    targets: Mapping[str, Wheelhouse]
    failures: Mapping[str, BuildkitError] = field(default_factory=dict)
    """The error of each target that got no set."""

    @property
    def errors(self) -> dict[str, str]:
        return {name: str(error) for name, error in self.failures.items()}

    @property
    def differences(self) -> dict[str, dict[str, str]]:
        """The packages that are not the same everywhere, with each target's version or ""."""
        versions = {target: house.versions for target, house in self.targets.items()}
        names = sorted({name for each in versions.values() for name in each})
        rows = {name: {it: versions[it].get(name, "") for it in versions} for name in names}
        return {name: row for name, row in rows.items() if len(set(row.values())) > 1}

    def as_text(self) -> str:
        """Return the wheelhouse.json that locks them all."""
        targets = {name: self.targets[name].stored_fields() for name in sorted(self.targets)}
        return WHEELHOUSES.dumps({"buildkit": buildkit_version(), "targets": targets})


def target_folder(profile: str, python: str) -> str:
    """Return the name of a target's folder, which is also its key in a lock."""
    return f"{profile}-py{python}"


def read_records(path: Path) -> Wheelhouse | Wheelhouses:
    """Read a wheelhouse.json of this or an earlier release, for one target or for several."""

    def parse_one(stored: dict[str, Any], folder: Path) -> Wheelhouse:
        house = _adapter().validate_python(upgrade_wheelhouse(stored) | {"folder": folder})
        for each in (it for it in house.packages if it.version):
            version = Version(each.version)
            named = parse_wheel_filename(each.wheel)[1] if each.wheel else version
            if Version(named.base_version) != Version(version.base_version):
                raise ValueError(f"{each.wheel} is not the wheel of {each}")
        return house

    def parse(stored: dict[str, Any]) -> Wheelhouse | Wheelhouses:
        if "targets" not in stored:
            return WHEELHOUSE.read(path, lambda one: parse_one(one, path.parent))
        houses = [parse_one(each, path.parent) for each in stored["targets"].values()]
        named = {target_folder(each.profile, each.python): each for each in houses}
        return Wheelhouses({key: replace(it, folder=it.folder / key) for key, it in named.items()})

    return WHEELHOUSES.read(path, parse)


def read_record(path: Path) -> Wheelhouse | None:
    """Read the wheelhouse.json of one target. Return None if there is no such record."""
    found = read_records(path) if path.exists() else None
    return found if isinstance(found, Wheelhouse) else None


@cache
def _adapter() -> TypeAdapter[Wheelhouse]:
    return TypeAdapter(Wheelhouse)
