"""The result of `buildkit doctor`, with its JSON and its printed form."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Self

from buildkit.audit.findings import Finding, listing
from buildkit.audit.report import escape_unprintable
from buildkit.doctor.survey import InstalledPackage, Survey
from buildkit.explain.match import finding_lines
from buildkit.records.formats import JsonModel

CLIENT, SCHEDULER = "client", "scheduler"

_NODES_SHOWN = 8


@dataclass(frozen=True)
class NodeFinding(Finding):
    """A finding, with the nodes on which it holds."""

    nodes: tuple[str, ...] = ()
    """`client`, `scheduler` or workers' addresses. Empty outside a cluster."""

    @classmethod
    def on(cls, nodes: Iterable[str], finding: Finding) -> Self:
        return cls(**asdict(finding), nodes=tuple(nodes))

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"nodes": list(self.nodes)}


@dataclass(frozen=True)
class Environment(JsonModel):
    """What was found on one machine, or on several that are alike."""

    JSON_FIELDS = (
        *("nodes", "survey.python", "survey.python_version", "survey.arch", "survey.glibc"),
        *("survey.driver", "survey.versions", "packages"),
    )

    survey: Survey
    nodes: tuple[str, ...] = ()

    @property
    def packages(self) -> list[InstalledPackage]:
        return [each for each in self.survey.packages if each.is_installed or each.copies]


@dataclass(frozen=True)
class Examination(JsonModel):
    """All that doctor has found, in one environment or across a cluster."""

    JSON_FIELDS = ("ok", "findings", "environments")

    environments: tuple[Environment, ...]
    findings: tuple[NodeFinding, ...]

    @property
    def ok(self) -> bool:
        """Whether there are no errors. There may be warnings."""
        return self.passes(strict=False)

    def passes(self, *, strict: bool) -> bool:
        failing = ("error", "warning") if strict else ("error",)
        return not any(each.severity in failing for each in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"schema": 1, **super().to_json()}


def format_examination(examination: Examination, *, strict: bool = False) -> str:
    """Return the text for people: the verdict, the findings, then what is installed where."""
    counts = Counter(each.severity for each in examination.findings)
    verdict = "PASS" if examination.passes(strict=strict) else "FAIL"
    tally = (f"{counts[s]} {s}{'' if counts[s] == 1 else 's'}" for s in ("error", "warning"))
    blocks = [[f"{verdict}: {', '.join(tally)}"]]
    for finding in examination.findings:
        where = [f"  on: {listing(finding.nodes, _NODES_SHOWN)}"] if finding.nodes else []
        heading, *rest = finding_lines(finding)
        blocks.append([heading, *where, *rest])
    blocks += (list(_inventory(environment)) for environment in examination.environments)
    return "\n\n".join("\n".join(map(escape_unprintable, block)) for block in blocks)


def _inventory(environment: Environment) -> Iterator[str]:
    survey = environment.survey
    facts = [f"Python {survey.python_version}", f"glibc {survey.glibc}" if survey.glibc else "musl"]
    facts += [f"driver {survey.driver}"] if survey.driver else []
    facts += (f"{name} {version}" for name, version in sorted(survey.versions.items()))
    yield f"{survey.python}: {', '.join(facts)}"
    if environment.nodes:
        yield f"  on: {listing(environment.nodes, _NODES_SHOWN)}"
    for package in environment.packages:
        state = package.version or ("of unknown version" if package.folder else "is not installed")
        yield f"  {package.name} {state}{', does not import' if package.import_failure else ''}"
        for copy in package.copies:
            role = "unused" if not copy.chosen else "fails" if copy.failure else "loads"
            details = [copy.version or "version unknown", copy.ownership, f"in {copy.place}"]
            yield f"    {role:<6} {copy.path}"
            yield f"           {', '.join(details)}, sha256 {(copy.sha256 or 'unknown')[:12]}"
    if not environment.packages:
        names = ", ".join(package.name for package in survey.packages)
        yield f"  None of {names} is installed. Name other packages with --package."
