"""The result of an examination, and its JSON form."""

from dataclasses import asdict, dataclass
from typing import Any

from buildkit.audit.report import Finding
from buildkit.doctor.survey import Package, Survey

CLIENT, SCHEDULER = "client", "scheduler"


@dataclass(frozen=True)
class NodeFinding(Finding):
    nodes: tuple[str, ...] = ()
    """`client`, `scheduler` or workers' addresses. Empty outside a cluster."""


@dataclass(frozen=True)
class Environment:
    """What was found on one machine, or on several that are alike."""

    survey: Survey
    nodes: tuple[str, ...] = ()

    @property
    def packages(self) -> list[Package]:
        return [each for each in self.survey.packages if each.is_installed or each.copies]

    def to_json(self) -> dict[str, Any]:
        fields = ("python", "python_version", "arch", "glibc", "driver", "versions")
        return {
            "nodes": list(self.nodes),
            **{field: getattr(self.survey, field) for field in fields},
            "packages": [_describe(package) for package in self.packages],
        }


@dataclass(frozen=True)
class Examination:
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
        return {
            "schema": 1,
            "ok": self.ok,
            "findings": [asdict(each) for each in self.findings],
            "environments": [each.to_json() for each in self.environments],
        }


def _describe(package: Package) -> dict[str, Any]:
    copies = [
        {
            "path": copy.path,
            "place": copy.place,
            "version": copy.version,
            "sha256": copy.sha256,
            "owner": copy.owner.installer if copy.owner else None,
            "owning_package": copy.owner.name if copy.owner else None,
            "loads": copy.chosen,
        }
        for copy in package.copies
    ]
    return {
        "name": package.name,
        "version": package.version,
        "folder": package.folder,
        "libraries": copies,
        "imports": package.is_installed and not (package.failure or package.import_timed_out),
        "dependencies": {name: each.version for name, each in package.dependencies.items()},
    }
