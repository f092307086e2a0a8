"""Making each package's wheel: taking it, repairing it or building it."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from buildkit.audit import Finding, Report, audit_paths
from buildkit.binary.wheel import parse_metadata, read_metadata
from buildkit.builder.api import run_plan
from buildkit.builder.lockfile import key_of, write_lock
from buildkit.builder.plan import Plan
from buildkit.builder.planning import make_plan
from buildkit.builder.settings import OPTIONS, Settings
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError, CheckFailedError
from buildkit.core.ledger import Ledger
from buildkit.core.redaction import redact
from buildkit.index.requirements import Line
from buildkit.recipe.catalog import recipe_for_distribution
from buildkit.repair.wheel import repair_wheel
from buildkit.wheelhouse.record import Origin, Package
from buildkit.wheelhouse.request import Order, concealed_setting, name_of, place_of
from buildkit.wheelhouse.store import Supply
from buildkit.wheelhouse.summary import counted

RELOCK = "the same command without --locked"
NUMPY = "numpy"
"""The one project whose ABI the audit reads from other projects' binaries."""


@dataclass
class Workshop:
    context: Context
    order: Order
    supply: Supply
    scratch: Path
    template: Settings
    """What every build is given, such as the number of jobs."""
    locked: bool = False
    numpy_limits: dict[Origin, SpecifierSet] = field(default_factory=dict)
    """The NumPy releases that each audited wheel can work with, by its origin."""
    checkouts: list[Path] = field(default_factory=list)
    """The project folders of the repositories that have been built."""
    _audits: dict[tuple[Path, ...], Report] = field(default_factory=dict)
    _made: dict[Origin, Package] = field(default_factory=dict)

    def path(self, package: Package) -> Path:
        return self.supply.store / package.sha256 / package.wheel

    def make(self, package: Package) -> Package:
        """Return the package with its wheel. An earlier one is kept if nothing can have changed.

        The record cannot tell that of a folder, of a hidden --config-settings value, or of a
        fault that an option has accepted. There the builder decides, by its own record.
        """
        is_fixed = not package.is_changeable or (self.locked and "://" in package.origin.address)
        settings = (each for line in self._lines(package) for each in line.config_settings)
        has_hidden = package.action == "build" and any(concealed_setting(s) != s for s in settings)
        is_reusable = package.wheel and is_fixed and not (has_hidden or package.accepted)
        if is_reusable and self.supply.kept(package.wheel, package.sha256):
            return package
        if package.action == "take":
            self.supply.fetch_again(package.name, package.origin)
            return self.take(package)
        made = self.repair(package) if package.action == "repair" else self.build(package)
        if self.locked and made.sha256 != package.sha256:
            changed = "buildkit" if is_fixed else f"buildkit or {package.origin.address}"
            changed += " or a --config-settings value" if has_hidden else ""
            raise CheckFailedError(
                f"{made.wheel} came out with other bytes than the locked ones.",
                f"Either {changed} has changed, or the project's build is not reproducible. Accept "
                f"the new wheel, keeping every release, with {RELOCK}.",
            )
        return made

    def take(self, package: Package) -> Package:
        return replace(package, wheel=package.origin.file, sha256=package.origin.sha256)

    def repair(self, package: Package) -> Package:
        """Return the package with its repaired wheel. Raises if a fault remains."""
        if package.origin not in self._made:
            self._made[package.origin] = self._repair(package)
        kept = ("wheel", "sha256", "changes", "inputs")
        return replace(package, **{key: getattr(self._made[package.origin], key) for key in kept})

    def _repair(self, package: Package) -> Package:
        self.context.step(f"Repairing {package}")
        pins = frozenset(package.inputs) if self.locked else None
        context = replace(self.context, ledger=Ledger(pins, RELOCK, RELOCK))
        repaired = repair_wheel(
            self.supply.fetch_again(package.name, package.origin),
            self.scratch / "repaired",
            profile=self.order.profile,
            provided=self.order.choices.provided,
            context=context,
        )
        wheel = self.supply.keep(repaired.wheel)
        return replace(
            package,
            wheel=wheel.name,
            sha256=wheel.parent.name,
            changes=tuple(it.replace(f"{context.home}{os.sep}", "") for it in repaired.changes),
            inputs=tuple(sorted(context.ledger.used)),
        )

    def check(self, package: Package) -> None:
        """Refuse a build that is known beforehand to be impossible."""
        if package.action == "build":
            self._plan(replace(self.context, listener=None), package)

    def build(self, package: Package) -> Package:
        """The result has the name, version and requirements that the new wheel states."""
        if not (made := self._made.get(package.origin)):
            made = self._made[package.origin] = self._build(package)
        kept = ("name", "version", "wheel", "sha256", "requires", "inputs", "accepted")
        return replace(package, **{key: getattr(made, key) for key in kept})

    def audit(self, packages: Sequence[Package]) -> dict[str, tuple[Finding, ...]]:
        """The findings for each package, with all the wheels judged together."""
        paths = tuple(map(self.path, packages))
        if paths and paths not in self._audits:
            self.context.step(f"Auditing {counted(len(paths), 'wheel')}")
            provided = self.order.choices.provided
            self._audits[paths] = audit_paths(paths, profile=self.order.profile, provided=provided)
        artifacts = self._audits[paths].artifacts if paths else ()
        for package, artifact in zip(packages, artifacts, strict=True):
            self.numpy_limits[package.origin] = SpecifierSet(artifact.numpy or "")
        return {
            package.name: tuple(
                replace(each, fix=each.fix.replace(f"{artifact.path.parent}{os.sep}", ""))
                for each in artifact.findings
            )
            for package, artifact in zip(packages, artifacts, strict=True)
            if artifact.findings
        }

    def numpy_conflicts(self, packages: Sequence[Package]) -> list[tuple[Package, SpecifierSet]]:
        """Return each audited package that cannot use the set's NumPy, with those that it can."""
        return [
            (package, allowed)
            for numpy in packages
            if numpy.name == NUMPY and numpy.version
            for package in packages
            if (allowed := self.numpy_limits.get(package.origin))
            if package is not numpy and not allowed.contains(numpy.version, prereleases=True)
        ]

    def faults(
        self, packages: Sequence[Package], *, ignoring: Collection[str] = ()
    ) -> dict[str, Finding]:
        """Each package's first error, but of the rules in `ignoring` and of wheels in --take."""
        vouched = {each.name for each in packages if self.order.vouches_for(each)}
        return {
            name: each
            for name, findings in self.audit(packages).items()
            for each in reversed(findings)
            if each.severity == "error" and name not in vouched and each.rule not in ignoring
        }

    def check_together(self, packages: Sequence[Package], only: Collection[str] = ()) -> None:
        """Raise if the audit finds an error among them, by any rule or `only` by some."""
        findings = self.audit(packages)
        errors = [
            f"{name}: {each}"
            for name in self.faults(packages)
            for each in findings[name]
            if each.severity == "error" and (each.rule in only or not only)
        ]
        if errors:
            heading = f"These wheels will not work together on {self.order.profile.name}:"
            relock = f"Choose the releases again with {RELOCK}. " if self.locked else ""
            raise CheckFailedError(
                "\n".join([heading, *errors]),
                f"{relock}--take NAME accepts a wheel whatever the audit finds.",
            )

    def _build(self, package: Package) -> Package:
        plan = self._plan(self.context, package)
        built = run_plan(plan, self.scratch / "built", context=self.context)
        if "://" in package.origin.address and (folder := built.plan.source.project_folder):
            self.checkouts.append(folder)
        wheel = self.supply.keep(built.path)
        stated = parse_metadata(read_metadata(wheel))
        name, version = canonicalize_name(stated.name), Version(stated.version)
        is_published = package.origin.sha256 and package.version
        if is_published and (name, Version(version.public)) != (
            package.name,
            Version(Version(package.version).public),
        ):
            raise BuildFailedError(
                f"The source of {package} gave the wheel of {name} {version}.",
                "Pin another release, or give a corrected source by its path.",
            )
        self.supply.learned[package.origin.address] = stated
        return replace(
            package,
            name=name,
            version=str(version),
            wheel=wheel.name,
            sha256=wheel.parent.name,
            requires=normalised(stated.requirements),
            inputs=built.inputs,
            accepted=built.accepted,
        )

    def _lines(self, package: Package) -> list[Line]:
        """Return the user's requirements and constraints that name it, or its address."""
        return [
            line
            for line in (*self.order.wanted, *self.order.constraints)
            if name_of(line) == package.name
            or (line.requirement.url and place_of(line.requirement.url) == package.origin.address)
        ]

    def _plan(self, context: Context, package: Package) -> Plan:
        order, origin, lines = self.order, package.origin, self._lines(package)
        source: str | Path = Path(origin.address)
        if origin.sha256:
            source = self.supply.fetch_again(package.name, origin)
        elif "://" in origin.address:  # the record's has no login
            given = next(filter(None, (it.requirement.url for it in lines)), None)
            source = given or self.supply.required_url(origin) or origin.address
        recipe = recipe_for_distribution(package.name)
        is_for_gpu = recipe.cuda if recipe else package.name in order.choices.build
        parse = OPTIONS["config_settings"].collect or list
        settings = replace(
            self.template,
            source=source,
            compute=order.choices.compute if is_for_gpu else None,
            config_settings=parse([it for line in lines for it in line.config_settings]),  # type: ignore[arg-type]
        )
        if not self.locked:
            return make_plan(context, settings)
        key = key_of(make_plan(replace(context, listener=None), settings))
        write_lock(lock := self.scratch / "buildkit.lock", {key: package.inputs})
        return make_plan(context, replace(settings, lock=lock))


def normalised(requirements: Iterable[str]) -> tuple[str, ...]:
    """Spelt, ordered and redacted as in a record, so that two lists can be compared."""

    def one(text: str) -> str:
        with suppress(InvalidRequirement):
            return str(Requirement(text))
        return text

    return tuple(sorted({redact(one(each)) for each in requirements}))
