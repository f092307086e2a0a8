"""Get each package's wheel: take the published one, repair or backport it, or build one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from buildkit.audit.system_libraries import CXX_RUNTIME
from buildkit.backport.cxx_runtime import CxxRuntime, get_cxx_runtime
from buildkit.binary.artifact import Artifact
from buildkit.binary.wheel import parse_metadata, read_metadata
from buildkit.builder.settings import OPTIONS, Settings, parse_config_settings
from buildkit.core.context import Context, Event
from buildkit.core.errors import BuildFailedError, BuildkitError, CheckFailedError
from buildkit.core.files import source_date_epoch
from buildkit.core.ledger import Input, Ledger
from buildkit.core.redaction import redact
from buildkit.index.requirements import Line, name_of
from buildkit.recipe.catalog import check_not_known_to_fail
from buildkit.records.output_folder import WHEELHOUSE_RECORD
from buildkit.repair.wheel import repair_wheel
from buildkit.wheelhouse.record import Origin, Package
from buildkit.wheelhouse.request import (
    RELOCK,
    WheelhouseRequest,
    concealed_setting,
    recorded_address,
)
from buildkit.wheelhouse.settings import as_package_advice
from buildkit.wheelhouse.store import PackageFinder, WheelStore

if TYPE_CHECKING:
    from buildkit.builder.plan import Plan

# The fields of a `Package` that each action decides.
_FROM_REPAIR = ("wheel", "sha256", "changes", "bundled", "changed", "requires", "inputs")
_FROM_BUILD = ("name", "version", "wheel", "sha256", "requires", "inputs", "accepted")
_RUNTIME_ORIGIN = Origin("conda-forge::libstdcxx")


class WheelMaker:
    """Puts packages' wheels into the store. Each origin is repaired or built only once."""

    def __init__(
        self,
        context: Context,
        request: WheelhouseRequest,
        store: WheelStore,
        finder: PackageFinder,
        scratch: Path,
    ) -> None:
        self._context, self._request, self._scratch = context, request, scratch
        self._store, self._finder = store, finder
        self._is_locked = request.settings.is_locked
        self._made: dict[Origin, Package] = {}
        self.checkouts: list[Path] = []
        """The project folders of the repositories that have been built."""

    def make(self, package: Package, others: Sequence[Package]) -> Package:
        """Return the package with its wheel. An earlier one is kept if nothing can have changed.

        The record cannot tell that of a folder, a hidden --config-settings value, the user's own
        recipe, or a fault that an option has accepted. There the builder decides, by its own key.
        `others` is the whole set.
        """
        is_runtime = package.origin == _RUNTIME_ORIGIN
        is_fixed = is_runtime or package.origin.sha256 or package.is_from_repository
        hidden_input = self._unrecorded_input(package)
        is_reusable = package.wheel and is_fixed and not (hidden_input or package.accepted)
        is_reusable = is_reusable and not self._request.was_built_for_another(package, others)
        if is_reusable and self._store.find(package.wheel, package.sha256):
            return package
        if package.action == "take":
            self._finder.fetch_origin(package.name, package.origin)
            return with_published_wheel(package)
        made = self.runtime(package) if is_runtime else self.repair_or_build(package, others)
        if self._is_locked and made.sha256 != package.sha256 and not package.is_local:
            suspects = ["buildkit", hidden_input]
            raise CheckFailedError(
                f"{made.wheel} came out with other bytes than the locked ones.",
                f"Either {' or '.join(filter(None, suspects))} has changed, or the project's build "
                f"is not reproducible. Accept the new wheel, keeping every release, with {RELOCK}.",
            )
        return made

    def repair_or_build(self, package: Package, others: Sequence[Package]) -> Package:
        """Return the package with the new wheel that its action gives, or fail."""
        is_repair = package.action != "build"
        known = self._made.get(package.origin)
        if not known or (not is_repair and self._request.was_built_for_another(known, others)):
            new = self._repair(package, others) if is_repair else self._build(package, others)
            self._made[package.origin] = new
        made, decided = self._made[package.origin], _FROM_REPAIR if is_repair else _FROM_BUILD
        return replace(package, **{name: getattr(made, name) for name in decided})

    def runtime(self, earlier: Package | None = None) -> Package:
        """Return the package of the C++ runtime, which backported wheels share."""
        why = "it is the C++ runtime of the backported wheels"
        package = earlier or Package(CXX_RUNTIME, "", "backport", why, _RUNTIME_ORIGIN)
        context = self._recording(package)
        wheel = self._store.add(get_cxx_runtime(context, self._request.profile.arch).wheel)
        return replace(
            package,
            version=parse_metadata(read_metadata(wheel)).version,
            wheel=wheel.name,
            sha256=wheel.parent.name,
            inputs=tuple(sorted(context.ledger.used)),
        )

    def read_published(self, package: Package) -> Artifact:
        """Return the facts of the package's published wheel."""
        return self._store.read(self._finder.fetch_origin(package.name, package.origin))

    def check_buildable(self, package: Package) -> None:
        """Fail if the package's build is known beforehand to be impossible."""
        request, name = self._request, package.name
        is_given = any(it.requirement.url or it.config_settings for it in self._lines(package))
        if not (
            is_given or request.has_own_recipe(name) or name in request.settings.package_settings
        ):
            check_not_known_to_fail(name, package.version, request.profile.libc.kind)
        with _advising_for_a_set(replace(self._context, listener=None), package) as context:
            self._plan_build(context, package, fetch=False)

    def _recording(self, package: Package) -> Context:
        """Return a context with a ledger for the package alone, which a lock holds to its pins."""
        return replace(self._context, ledger=Ledger(self._pins(package), RELOCK, RELOCK))

    def _repair(self, package: Package, others: Sequence[Package]) -> Package:
        """Repair or backport the published wheel, unless the cache has the result or a refusal."""
        required = published_requirements(package, others) if package.action == "backport" else []
        wheels = [(each.origin.file, each.origin.sha256) for each in (package, *required)]
        asked = self._request.settings
        target = (self._request.profile, sorted(asked.provided), asked.compute)
        pins = sorted(package.inputs) if self._is_locked else None

        def attempt() -> Package | CheckFailedError:
            try:
                return self._run_repair(package, required)
            except CheckFailedError as refusal:
                return refusal

        outcome = self._store.remembered(
            (package.action, wheels, target, pins, source_date_epoch()),
            attempt,
            lambda it: not isinstance(it, Package) or self._store.find(it.wheel, it.sha256),
        )
        if isinstance(outcome, CheckFailedError):
            raise outcome
        return outcome

    def _run_repair(self, package: Package, required: Sequence[Package]) -> Package:
        is_backport, context = package.action == "backport", self._recording(package)
        context.step(f"{'Backporting' if is_backport else 'Repairing'} {package}")
        repaired = repair_wheel(
            self._finder.fetch_origin(package.name, package.origin),
            self._scratch / "repaired",
            profile=self._request.profile,
            provided=self._request.settings.provided,
            compute=self._request.settings.compute,
            beside=list(map(self.read_published, required)),
            backport=is_backport,
            recompress=not is_backport,  # locks hold the checksums of such repairs
            context=context,
        )
        wheel = self._store.add(repaired.wheel)
        repaired.wheel.unlink()  # a set may have gigabytes of them
        bundled = tuple(each.file for each in repaired.details if each.kind == "bundled")
        rewritten = {it.file for it in repaired.details if it.kind in ("patched", "backported")}
        return replace(
            package,
            wheel=wheel.name,
            sha256=wheel.parent.name,
            changes=tuple(it.replace(f"{context.home}{os.sep}", "") for it in repaired.changes),
            requires=(CxxRuntime(repaired.runtime).requirement,) if repaired.runtime else (),
            bundled=bundled,
            changed=tuple(sorted(rewritten.difference(bundled))),
            inputs=tuple(sorted(context.ledger.used)),
        )

    def _build(self, package: Package, others: Sequence[Package]) -> Package:
        from buildkit.builder.api import run_plan  # slow, and most sets build nothing

        with (
            _advising_for_a_set(self._context, package) as context,
            self._request.building(package, others),
        ):
            plan = self._plan_build(context, package, fetch=True)
            built = run_plan(plan, self._scratch / "built", context=context)
        if package.is_from_repository and (folder := built.plan.source.project_folder):
            self.checkouts.append(folder)
        wheel = self._store.add(built.path)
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
        self._finder.built_metadata[package.origin.address] = stated
        return replace(
            package,
            name=name,
            version=str(version),
            wheel=wheel.name,
            sha256=wheel.parent.name,
            requires=canonical_requirements(stated.requirements),
            inputs=built.inputs,
            accepted=built.accepted,
        )

    def _plan_build(self, context: Context, package: Package, *, fetch: bool) -> "Plan":
        from buildkit.builder.planning import make_plan  # slow, and most sets build nothing

        request, asked = self._request, self._request.settings
        recipe = request.recipe_for(package.name)
        is_for_gpu = recipe.cuda if recipe else package.name in request.build
        settings = Settings(
            self._source(package),
            asked.profile,
            python=request.target.python,
            compute=asked.compute if is_for_gpu else None,
            config_settings=parse_config_settings(self._config_settings(package)),
            provided=asked.provided,
            test=False,  # the wheels are tested together
            jobs=asked.jobs,
            allow_missing_extensions=asked.allow_missing_extensions,
            allow_host_compiler=asked.allow_host_compiler,
            allow_unpinned_downloads=asked.allow_unpinned_downloads,
            allowed_paths=asked.allowed_paths,
            lock=(asked.lock or Path(asked.output, WHEELHOUSE_RECORD)) if self._is_locked else None,
            **_servers_from_environment(),
        )
        own = dict(asked.package_settings.get(package.name, {}))
        if "config_settings" in own:
            own["config_settings"] = {**own["config_settings"], **(settings.config_settings or {})}
        own["allowed_paths"] = (*settings.allowed_paths, *own.get("allowed_paths", ()))
        return make_plan(context, replace(settings, **own), fetch=fetch, pins=self._pins(package))

    def _source(self, package: Package) -> str | Path:
        """Return the package's sdist, folder or repository, as a build's settings name it."""
        origin = package.origin
        if origin.sha256:
            return self._finder.fetch_origin(package.name, origin)
        if not package.is_from_repository:
            return Path(origin.address)
        # The record's address has no login, so the one that was given comes first.
        given = next(filter(None, (it.requirement.url for it in self._lines(package))), None)
        return given or self._finder.required_url(origin) or origin.address

    def _pins(self, package: Package) -> frozenset[Input] | None:
        """Return the inputs that a lock enforces, or that an earlier build of this source used."""
        is_rebuilt = package.action == "build" and package.inputs and not package.is_local
        return frozenset(package.inputs) if self._is_locked or is_rebuilt else None

    def _unrecorded_input(self, package: Package) -> str:
        """Name an input of the package's build whose change its record would not show, if any."""
        if package.action != "build":
            return ""
        if any(concealed_setting(each) != each for each in self._config_settings(package)):
            return "a --config-settings value"
        own = Settings("", **self._request.settings.package_settings.get(package.name, {}))
        if own.secrets or own.library_dirs:
            return f"what [tool.buildkit.package.{package.name}] names"
        return "your recipe" if self._request.has_own_recipe(package.name) else ""

    def _config_settings(self, package: Package) -> list[str]:
        return [each for line in self._lines(package) for each in line.config_settings]

    def _lines(self, package: Package) -> list[Line]:
        """Return the user's requirements and constraints that name it, or its address."""
        return [
            line
            for line in self._request.all_lines
            if name_of(line) == package.name
            or ((url := line.requirement.url) and recorded_address(url) == package.origin.address)
        ]


def with_published_wheel(package: Package) -> Package:
    """Return the package with its origin as its wheel."""
    return replace(package, wheel=package.origin.file, sha256=package.origin.sha256)


def canonical_requirements(requirements: Iterable[str]) -> tuple[str, ...]:
    """Return them spelt, ordered and redacted as in a record, so that two lists can be compared."""

    def one(text: str) -> str:
        with suppress(InvalidRequirement):
            return str(Requirement(text))
        return text

    return tuple(sorted({redact(one(each)) for each in requirements}))


def published_requirements(package: Package, others: Sequence[Package]) -> list[Package]:
    """Return the packages with a published wheel that this one requires, directly or not."""
    return [it for it in package.dependencies(others) if it.origin.file.endswith(".whl")]


def _servers_from_environment() -> dict[str, Any]:
    """Return the settings that BUILDKIT_COMPILER_CACHE and its like give to every build."""
    variables = {name: option.variable for name, option in OPTIONS.items() if option.variable}
    return {name: os.environ.get(variable) or None for name, variable in variables.items()}


@contextmanager
def _advising_for_a_set(context: Context, package: Package) -> Iterator[Context]:
    """Yield a build's context. Its advice names the package's table, and not `wheel`'s options."""

    def listen(event: Event) -> None:
        is_advice = event.kind in ("note", "warning")
        advice = as_package_advice(event.message, package.name) if is_advice else event.message
        context.emit(replace(event, message=advice))

    try:
        yield replace(context, listener=listen)
    except BuildkitError as error:
        cause, fix = (as_package_advice(it, package.name) for it in (error.cause, error.cure))
        raise type(error)(cause, fix) from None
