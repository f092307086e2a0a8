"""The steps from requirements to a wheelhouse, in the order in which they run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent

from buildkit.core.context import Context, fingerprint, without_repeats
from buildkit.core.errors import BuildkitError, InputError, from_os_error
from buildkit.core.files import output_folder, write_if_changed
from buildkit.core.ledger import Ledger
from buildkit.core.options import takes_fields_of
from buildkit.index.request import supported_tags
from buildkit.network import settings as network
from buildkit.records.formats import buildkit_version
from buildkit.sandbox.install import python_for, split_requests
from buildkit.target.load import load_profile
from buildkit.target.policy import PYTHON_LIBRARIES
from buildkit.target.profile import ProfileRef
from buildkit.toolchain.python import choose_python
from buildkit.wheelhouse.audit import SetAuditor
from buildkit.wheelhouse.make import WheelMaker, normalised
from buildkit.wheelhouse.output import REQUIREMENTS_FILE, WheelhouseFolder
from buildkit.wheelhouse.plan import plan_packages
from buildkit.wheelhouse.record import Package, Wheelhouse, read_record
from buildkit.wheelhouse.request import (
    NO_BACKPORT,
    RELOCK,
    WheelhouseRequest,
    read_request,
    without_secrets,
)
from buildkit.wheelhouse.settings import WheelhouseSettings
from buildkit.wheelhouse.store import PackageFinder, WheelStore
from buildkit.wheelhouse.summary import table
from buildkit.wheelhouse.test import parse_test_command, run_wheelhouse_tests

INCOMPLETE = "incomplete"
"""The subfolder that gets what a failed run has made."""


@dataclass(frozen=True, kw_only=True)
class _Arguments(WheelhouseSettings):
    context: Context | None = None


@takes_fields_of(_Arguments, ProfileRef=ProfileRef)
def make_wheelhouse(settings: _Arguments) -> Wheelhouse:
    """Gather wheels of all that the requirements need, and show that they work on the target.

    They reach `output` only once all of them have passed. With `dry_run` the result is the plan,
    and nothing is compiled or written.
    """
    own_test = parse_test_command(settings)
    if settings.upgrade and settings.is_locked:
        raise InputError("--upgrade and --locked contradict each other.", "Leave one of them out.")
    profile = load_profile(settings.profile, compute=settings.compute)
    output = Path(settings.output)
    output = output.resolve() if settings.dry_run else output_folder(output)
    context = (settings.context or Context()).writing_to(output)
    context = replace(context, recipes=(*settings.recipes, *context.recipes))

    with context.lock(f"wheelhouse-{fingerprint(output)}"):
        # 1. Read what is asked, and what earlier runs have left.
        folder, incomplete = WheelhouseFolder(output), WheelhouseFolder(output / INCOMPLETE)
        folder.check()
        records = [] if settings.upgrade else [incomplete.earlier, folder.earlier]
        lock = _read_lock(settings.lock or folder.record_file) if settings.is_locked else None
        python = choose_python(profile, settings.python or (lock.python if lock else None))
        request = read_request(
            settings, load_profile(profile, python=python), python, context.recipes
        )

        with _open_steps(context, request) as steps:
            # 2. Choose each package's release, and how to get its wheel.
            if lock:
                house = _check_lock(lock, request)
            else:
                house = steps.earlier_plan(records, from_cache=context.offline) or steps.plan()
            if settings.dry_run:
                return replace(_untested(house), folder=output)

            # 3. Get each package's wheel.
            for record in filter(None, records):
                steps.store.adopt(record)
            house, failures = steps.make_wheels(house)
            wheels = {each.name: steps.store.path(each) for each in house.packages if each.wheel}

            # 4. Stop if the folder holds this set already, or something that is in its way.
            folder.check_rivals(house, supported_tags(python, request.target.platforms))
            if (same := folder.holding(house)) and _needs_no_checks(same, request):
                context.note("Nothing has changed. --upgrade looks for newer releases.")
                incomplete.clear()
                return same
            folder.check({each.wheel: each.sha256 for each in house.packages if each.wheel})
            if not failures:
                folder.check_target(house)

            # 5. Audit and test the wheels together.
            try:
                _raise_failed_builds(failures)
                house = steps.audit(house)
                if settings.test:
                    house = run_wheelhouse_tests(steps.context, request, house, wheels, own_test)
            except BuildkitError as error:
                incomplete.publish(house, wheels)
                fix = f"{error.cure}\n{_describe_what_is_left(folder)}".strip()
                raise type(error)(error.cause, fix) from None

            # 6. Publish them.
            house = folder.publish(replace(house, complete=True), wheels)
            incomplete.clear()
            return house


def wheels_for(
    files: Sequence[str | Path],
    profile: ProfileRef,
    requirements: Sequence[str | Path],
    *,
    python: str | None = None,
    pins: Mapping[str, str] | None = None,
    backport: bool = True,
    context: Context,
) -> tuple[list[Path], str]:
    """Return audited wheels, in the cache, of the files and `requirements`, and their Python.

    This is a wheelhouse without its test and its folder, for a sandbox or a bundle. Wheel files
    among `requirements` are used as they are, and come first. `pins` gives some versions.
    """
    target, (given, wanted) = load_profile(profile), split_requests(requirements)
    python, names = python_for(given, target, python), [each.project for each in given]
    settings = WheelhouseSettings(
        [*(each.path for each in given), *map(str, wanted)],
        profile,
        requirement_files=files,
        backport=backport,
        take=names,
        provided=tuple(PYTHON_LIBRARIES),
    )
    target = load_profile(target, python=python)
    request = read_request(settings, target, python, context.recipes).pinned(pins or {})
    with _open_steps(context, request) as steps:
        house = steps.earlier_plan([], from_cache=True) or steps.plan()
        house, failures = steps.make_wheels(house)
        _raise_failed_builds(failures)
        if not house.is_audited:
            steps.audit(house)
        others = [steps.store.path(each) for each in house.packages if each.name not in names]
        return [*(each.path for each in given), *others], python


@contextmanager
def _open_steps(context: Context, request: WheelhouseRequest) -> Iterator["_Steps"]:
    context = replace(context, listener=without_repeats(context.listener))
    with context.scratch() as scratch, network.overriding(request.index_settings):
        yield _Steps(context, request, scratch)


class _Steps:
    """The steps that `make_wheelhouse` and `wheels_for` share: plan, make the wheels, audit."""

    def __init__(self, context: Context, request: WheelhouseRequest, scratch: Path) -> None:
        self.context, self._request = context, request
        self.store = WheelStore(context)
        self._finder = PackageFinder(context, request, self.store, scratch)
        self._maker = WheelMaker(context, request, self.store, self._finder, scratch)
        self._auditor = SetAuditor(context, request, self.store)
        self._cached_record = self.store.folder / f"{fingerprint(request.terms())}.json"

    def earlier_plan(
        self, records: Sequence[Wheelhouse | None], *, from_cache: bool
    ) -> Wheelhouse | None:
        """Return the first record of the same request. Offline, it may be from other indexes."""
        if from_cache:
            with suppress(InputError):
                records = [*records, read_record(self._cached_record)]
        terms, indexes = self._request.terms(), self._request.index_fingerprint()
        for record in filter(None, records):
            is_same = _terms_met(record, terms) == set(terms)
            # A release that failed to build may have been fixed since.
            is_current = record.indexes == indexes and record.has_all_wheels
            if record.packages and is_same and (is_current or self.context.offline):
                self._request.check_uv_sources(record.packages)
                return replace(record, request=terms)
        return None

    def plan(self, earlier: Sequence[Package] = ()) -> Wheelhouse:
        """Resolve the requirements, keeping the `earlier` releases where they fit."""
        request = self._request
        packages = plan_packages(
            self.context, request, self._finder, self._maker, self._auditor, earlier
        )
        target, terms = (request.profile.name, request.target.python), request.terms()
        return Wheelhouse(*target, terms, request.index_fingerprint(), tuple(packages))

    def make_wheels(self, house: Wheelhouse) -> tuple[Wheelhouse, dict[str, BuildkitError]]:
        """Return the set with its wheels, and each package's failure, which stops no other.

        The plan is made again if a built wheel shows what no plan could know: other requirements
        than its source stated, or that it was built for another NumPy.
        """
        while True:
            planned, (packages, failures) = house.packages, self._make_each(house.packages)
            if packages != planned:
                house = replace(house, packages=packages, audited_by="")
            self._request.check_uv_sources(packages, self._maker.checkouts)
            metadata_changed = any(map(_metadata_changed, planned, packages))
            if failures or not (metadata_changed or self._has_new_numpy_conflict(house)):
                return _untested(house), failures
            self.context.note("The wheels tell more than the plan knew, so the plan is redone.")
            house = self.plan(() if metadata_changed else packages)

    def _make_each(
        self, packages: Sequence[Package]
    ) -> tuple[tuple[Package, ...], dict[str, BuildkitError]]:
        """Make each wheel. While some versions are unknown, build only those packages."""
        unknown = [each for each in packages if not each.version]
        builds = [it for it in unknown or packages if it.action == "build" and not it.wheel]
        if builds:
            self.context.note(f"The plan is:\n{indent(table(packages), '  ')}")
        made, failures, number = {}, {}, 0
        for package in _parents_first(packages):
            if package in builds:
                number += 1
                self.context.step(f"Building {package} ({number} of {len(builds)})")
            try:
                must_wait = unknown and package not in builds
                new = package if must_wait else self._maker.make(package, packages)
            except (BuildkitError, OSError) as raised:
                error = from_os_error(raised) if isinstance(raised, OSError) else raised
                self.context.warn(f"{package} failed. The other packages go on.")
                failures[str(package)] = error
                made[package] = replace(package, wheel="", sha256="", error=error.cause)
                continue
            made[package] = replace(new, error="")
            if new.wheel:
                self._finder.requirers.append(self.store.path(new))
            if self._request.settings.is_locked and _metadata_changed(package, new):
                raise Ledger(relock=RELOCK).drift(f"{new} now has other requirements")
        return tuple(made[each] for each in packages), failures

    def _has_new_numpy_conflict(self, house: Wheelhouse) -> bool:
        """Return whether a wheel that no plan has seen cannot use the set's NumPy."""
        if self._request.settings.is_locked or house.is_audited:
            return False
        seen = set(self._auditor.numpy_limits)
        self._auditor.audit(house.packages)
        conflicts = self._auditor.numpy_conflicts(house.packages)
        return any(package.origin not in seen for package, _ in conflicts)

    def audit(self, house: Wheelhouse) -> Wheelhouse:
        """Audit the wheels together, and keep the record of a set that passes in the cache."""
        self._auditor.check(house.packages)
        findings = self._auditor.audit(house.packages)
        house = replace(house, findings=findings, audited_by=buildkit_version())
        write_if_changed(self._cached_record, house.as_text())
        return house


def _read_lock(path: Path) -> Wheelhouse:
    """Return the record at `path`, or fail unless it is of a whole set that has passed."""
    if not path.is_file():
        raise InputError(
            f"There is no lock file {path}.",
            f"Name an earlier run's wheelhouse.json with --lock-file, or write one with {RELOCK}.",
        )
    record = read_record(path)
    # A set that lists this file has passed, though a kill may have cut its copying short.
    if not (record.complete or REQUIREMENTS_FILE in record.files):
        raise InputError(f"{path} is from a run that failed.", f"Finish it with {RELOCK}.")
    if not record.has_all_wheels:
        raise InputError(f"{path} does not list a whole set.", f"Write it again with {RELOCK}.")
    return record


def _check_lock(lock: Wheelhouse, request: WheelhouseRequest) -> Wheelhouse:
    """Return the locked set, or fail if it was made for another request."""
    now, then = set(request.terms()), _terms_met(lock, request.terms())
    if now == then:
        request.check_uv_sources(lock.packages)
        return replace(lock, request=request.terms())
    lines = [f"only now: {each}" for each in sorted(now - then)]
    lines += [f"only in the lock: {each}" for each in sorted(then - now)]
    raise InputError(
        "The lock file does not match:\n" + indent("\n".join(lines), "    "),
        f"Undo the change, or accept it with {RELOCK}.",
    )


def _terms_met(record: Wheelhouse, asked: Sequence[str]) -> set[str]:
    """Return a record's terms. A set that has no backport meets --no-backport, if that is asked."""
    terms = set(map(without_secrets, record.request))
    return terms if record.actions["backport"] else terms | ({NO_BACKPORT} & set(asked))


def _untested(house: Wheelhouse) -> Wheelhouse:
    """Return the set without what an earlier run has recorded of its test and its folder."""
    return replace(house, complete=False, test=None, fully_tested=False, files={})


def _parents_first(packages: Sequence[Package]) -> list[Package]:
    """Order them so that each follows those that require it, whose wheels may hold its address."""
    ordered, left = list[Package](), list(packages)
    while left:
        waiting = {each.name for each in left}
        ready = [each for each in left if waiting.isdisjoint(each.required_by)] or left[:1]
        ordered += ready
        left = [each for each in left if each not in ready]
    return ordered


def _metadata_changed(planned: Package, made: Package) -> bool:
    """Return whether a wheel states another version or other requirements than were planned."""
    same_requirements = normalised(made.requires) == normalised(planned.requires)
    return made.version != planned.version or not same_requirements


def _needs_no_checks(house: Wheelhouse, request: WheelhouseRequest) -> bool:
    """Return whether a set has already passed every check that this run would make.

    A record cannot tell whether the user's test command or a recipe's smoke test has changed.
    """
    settings = request.settings
    has_own_recipe = any(request.has_own_recipe(each.name) for each in house.packages)
    is_tested = house.fully_tested and settings.test_command is None and not has_own_recipe
    return house.is_audited and (is_tested or not settings.test)


def _raise_failed_builds(failures: Mapping[str, BuildkitError]) -> None:
    if failures:
        blocks = [f"{name} failed:\n{indent(str(it), '  ')}" for name, it in failures.items()]
        raise type(next(iter(failures.values())))("\n".join(blocks))


def _describe_what_is_left(folder: WheelhouseFolder) -> str:
    kept = f" The earlier set in {folder.path} is as it was." if folder.earlier else ""
    return (
        f"No wheelhouse was written.{kept} What is ready lies in {folder.path / INCOMPLETE}, and "
        "the same command goes on from there."
    )
