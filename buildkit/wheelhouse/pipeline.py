"""The steps from requirements to wheelhouses, in the order in which they run."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from buildkit.builder.source.project_settings import package_settings
from buildkit.core.context import Context, Event, fingerprint, without_repeats
from buildkit.core.errors import BuildkitError, InputError, suggest
from buildkit.core.files import output_folder, write_if_changed
from buildkit.core.ledger import Input, Ledger, Upgrade
from buildkit.core.options import takes_fields_of
from buildkit.core.versions import without_patch
from buildkit.index.request import supported_tags
from buildkit.records.output_folder import WHEELHOUSE_RECORD
from buildkit.sandbox.commands import Command
from buildkit.sandbox.install import python_for, split_requests
from buildkit.target.load import load_profile
from buildkit.target.policy import PYTHON_LIBRARIES
from buildkit.target.profile import Profile, ProfileRef
from buildkit.toolchain.python import own_release
from buildkit.wheelhouse.folder import WheelhouseFolder
from buildkit.wheelhouse.gather import Gatherer
from buildkit.wheelhouse.lock import Lock, Pins, changes_since, commit_pins
from buildkit.wheelhouse.record import Wheelhouse, Wheelhouses, target_folder
from buildkit.wheelhouse.request import WheelhouseRequest, read_request, target_python
from buildkit.wheelhouse.settings import WheelhouseSettings, WheelhousesSettings, as_package_advice
from buildkit.wheelhouse.targets import Aligner
from buildkit.wheelhouse.test import parse_test_command

INCOMPLETE = "incomplete"
"""The subfolder that gets what a failed run has made."""


@dataclass(frozen=True, kw_only=True)
class _OneTarget(WheelhouseSettings):
    context: Context | None = None


@dataclass(frozen=True, kw_only=True)
class _SeveralTargets(WheelhousesSettings):
    context: Context | None = None


@dataclass
class _Target:
    """A target's folder, and its set on the way there."""

    gatherer: Gatherer
    folder: WheelhouseFolder
    incomplete: WheelhouseFolder
    earlier: Wheelhouse | None
    """The set that the lock has for it."""
    checked: Wheelhouse | None = None
    """The set that has passed. A new plan takes its place in the gatherer."""


@takes_fields_of(_OneTarget, ProfileRef=ProfileRef)
def make_wheelhouse(settings: _OneTarget) -> Wheelhouse:
    """Gather wheels of all that the requirements need, and show that they work on the target.

    They reach `output` only once all of them have passed. With `dry_run` the result is the plan,
    and nothing is compiled or written.
    """
    houses = make_wheelhouses(**vars(settings))
    for error in houses.failures.values():  # a lock may have supplied several Pythons
        raise error
    return next(iter(houses.targets.values()))


@takes_fields_of(_SeveralTargets, ProfileRef=ProfileRef)
def make_wheelhouses(settings: _SeveralTargets) -> Wheelhouses:
    """Make a wheelhouse for each of the profiles with each of the Pythons, and one lock for all.

    Of several targets, one that fails stops no other, and is among the result's `failures`.
    """
    own_test, upgrade = parse_test_command(settings), _read_upgrade(settings)
    settings = replace(
        settings,
        profile=_as_list(settings.profile),
        python=_as_list(settings.python),
        dry_run=settings.dry_run or settings.why is not None,
        package_settings=_read_package_settings(settings),
    )
    output = Path(settings.output)
    output = output.resolve() if settings.dry_run else output_folder(output)
    context = (settings.context or Context()).writing_to(output)
    context = replace(context, recipes=(*settings.recipes, *context.recipes))
    context = replace(context, listener=without_repeats(context.listener))

    with context.lock(f"wheelhouse-{fingerprint(output)}"), context.scratch() as scratch:
        # 1. Read what is asked, and what earlier runs have left.
        lock = own_lock = Lock.read(output / WHEELHOUSE_RECORD)
        if settings.is_locked:
            lock = Lock.read_required(Path(settings.lock or own_lock.path))
        keeps_lock = settings.is_locked and _is_same_file(lock.path, own_lock.path)
        requests = _read_requests(context, settings, lock)
        has_subfolders = len(requests) > 1 or own_lock.has_subfolders
        top = WheelhouseFolder(output, keeps_lock=keeps_lock or has_subfolders)
        if has_subfolders:
            top.check_movable([*requests, *(own_lock.sets if own_lock.has_subfolders else ())])
        run = _Run(context, lock, requests, upgrade)
        for name, request in requests.items():
            folder = _subfolder(output / name, lock) if has_subfolders else top
            run.add(name, request, folder, scratch / name)

        # 2. Choose each package's release, and how to get its wheel.
        run.for_each(run.targets, _plan)
        run.align()
        run.check_names(settings)
        if settings.dry_run:
            return run.result(_as_plan)

        while pending := run.unchecked():
            # 3. Get each package's wheel. A build may show more than the plan knew.
            run.for_each(pending, lambda target: target.gatherer.make_wheels())
            run.check_names(settings)
            if not run.align():
                # 4. Audit and test them. A release that fails is passed over, on every target.
                run.for_each(pending, partial(_check, own_test=own_test))
                run.align()

        # 5. Publish the sets, and then the lock of all of them.
        run.for_each(run.targets, _publish)
        houses = run.result(lambda target: target.gatherer.house)
        # A single set that lay in the top folder stays there until it has a subfolder.
        is_moved = own_lock.has_subfolders or own_lock.sets.keys() <= houses.targets.keys()
        if has_subfolders and houses.targets and is_moved:
            if not keeps_lock:  # it keeps the targets that have failed or were not asked for
                whole = Wheelhouses({**own_lock.sets, **houses.targets})
                write_if_changed(own_lock.path, whole.as_text())
                if others := sorted(own_lock.sets.keys() - requests.keys()):
                    context.note(f"The lock also has {', '.join(others)}, left as before.")
            top.clear()
        return houses


def wheels_for(
    files: Sequence[str | Path],
    profile: ProfileRef,
    requirements: Sequence[str | Path],
    *,
    python: str | None = None,
    pins: Mapping[str, str] | None = None,
    commits: Sequence[Input] = (),
    backport: bool = True,
    context: Context,
) -> tuple[list[Path], str]:
    """Return audited wheels, in the cache, of the files and `requirements`, and their Python.

    This is a wheelhouse without its test and its folder, for a sandbox or a bundle. Wheel files
    among `requirements` are used as they are, and come first. `pins` gives the versions to keep,
    unless a requirement forbids one or the context's ledger asks to upgrade it. The commits of
    repositories are noted in that ledger, and `commits` gives those of an earlier run to keep.
    """
    target, (given, wanted) = load_profile(profile), split_requests(requirements)
    names, ledger = [each.project for each in given], context.ledger
    upgrade = ledger.newer
    settings = WheelhouseSettings(
        [*(each.path for each in given), *map(str, wanted)],
        profile,
        requirement_files=files,
        python=python,
        backport=backport,
        take=names,
        pins=pins or {},
        provided=tuple(PYTHON_LIBRARIES),
    )
    settings = replace(settings, package_settings=_read_package_settings(settings))
    release = target_python(settings, target, python_for(given, target, python) if given else None)
    python = without_patch(release)
    context = replace(
        context, listener=without_repeats(context.listener), ledger=Ledger(newer=upgrade)
    )
    target = load_profile(target, python=python)
    release = own_release(context, python, target)  # whichever patch release was asked for
    request = read_request(settings, target, release, context.recipes, context=context)
    with context.scratch() as scratch:
        kept = [each for each in commits if not upgrade.covers(each.name)]
        gatherer = Gatherer(context, Pins(request, (), upgrade, kept), scratch)
        with gatherer.using_indexes():
            if not gatherer.reuse_plan(from_cache=True):
                gatherer.plan()
            gatherer.make_wheels()
            if gatherer.failures or not gatherer.house.is_audited:
                gatherer.audit()
                gatherer.remember()
    ledger.used.update(commit_pins(gatherer.house.packages))
    others = [path for name, path in gatherer.wheels.items() if name not in names]
    return [*(each.path for each in given), *others], python


def _as_list(given: Any) -> list[Any]:
    """Return a list of the profiles or Pythons, of which the caller may have given just one."""
    return [given] if given and isinstance(given, str | Path | Profile) else list(given or ())


def _read_upgrade(settings: WheelhouseSettings) -> Upgrade:
    upgrade = Upgrade(settings.upgrade, settings.upgrade_packages)
    if upgrade and settings.is_locked:
        option = "--upgrade" if settings.upgrade else "--upgrade-package"
        raise InputError(f"{option} and --locked contradict each other.", "Leave one of them out.")
    return upgrade


def _read_package_settings(settings: WheelhouseSettings) -> dict[str, Mapping[str, Any]]:
    """Return each package's own settings. Those that were given win, then the working folder's.

    A pyproject.toml that -r names, or that lies beside such a file, counts too.
    """
    files = (Path(str(each).partition("[")[0]) for each in settings.requirement_files)
    found: dict[str, Mapping[str, Any]] = {}
    for folder in (*(each.parent for each in files if os.path.isfile(each)), Path()):  # noqa: PTH113
        found |= package_settings(folder)
    return found | {canonicalize_name(name): it for name, it in settings.package_settings.items()}


def _read_requests(
    context: Context, settings: WheelhousesSettings, lock: Lock
) -> dict[str, WheelhouseRequest]:
    """Return the request of each target, by its folder.

    A lock of several targets, or one that is followed, supplies what the settings leave out.
    """
    has_defaults = bool(lock.sets) and (settings.is_locked or lock.has_subfolders)
    requests: dict[str, WheelhouseRequest] = {}
    for reference in settings.profile or (lock.profiles() if has_defaults else ["host"]):
        profile = load_profile(reference, compute=settings.compute)
        is_open = has_defaults and (settings.is_locked or not profile.python.version)
        for asked in settings.python or (lock.pythons(profile.name) if is_open else [""]):
            own = settings.for_target(reference, asked if settings.python else None)
            python = target_python(own, profile, asked)
            target = load_profile(profile, python=python)
            request = read_request(own, target, python, context.recipes, context=context)
            name = target_folder(profile.name, request.target.python)
            if requests.setdefault(name, request).terms() != request.terms():
                raise InputError(
                    f"Two different targets would both have the folder {name}.",
                    "Rename one of the profiles, or give each Python with one patch release.",
                )
    return requests


def _is_same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)


def _subfolder(path: Path, lock: Lock) -> WheelhouseFolder:
    return WheelhouseFolder(path, keeps_lock=_is_same_file(lock.path, path / WHEELHOUSE_RECORD))


class _Run:
    """The targets of one command that have not failed so far, and the errors of the others."""

    def __init__(
        self, context: Context, lock: Lock, names: Collection[str], upgrade: Upgrade
    ) -> None:
        self._context, self._lock, self._upgrade = context, lock, upgrade
        self._is_several = len(names) > 1
        self.targets: dict[str, _Target] = {}
        self._failures: dict[str, BuildkitError] = {}
        self._others = [house for name, house in lock.sets.items() if name not in names]
        """The lock's sets for the targets that were not asked for."""
        self._aligner = Aligner(lock.sets, upgrade)
        commits = commit_pins(it for house in lock.sets.values() for it in house.packages)
        self._commits = [each for each in commits if not upgrade.covers(each.name)]

    def add(
        self, name: str, request: WheelhouseRequest, folder: WheelhouseFolder, scratch: Path
    ) -> None:
        """Add a target. Fail if its folder is in the way, or if a lock to follow does not match."""
        folder.check()
        incomplete, lock = WheelhouseFolder(folder.path / INCOMPLETE), self._lock
        earlier = lock.sets.get(name)
        records = list(filter(None, (earlier, incomplete.earlier)))
        scratch.mkdir()
        context = _naming_target(self._context, name) if self._is_several else self._context
        gatherer = Gatherer(context, Pins(request, records, self._upgrade, self._commits), scratch)
        if request.settings.is_locked:
            gatherer.house = earlier = lock.exact_set(request)
        self.targets[name] = _Target(gatherer, folder, incomplete, earlier)

    def for_each(self, targets: Mapping[str, _Target], step: Callable[[_Target], None]) -> None:
        """Take a step for each of the targets. Of several, one that fails is left behind."""
        for name, target in list(targets.items()):
            if name not in self._failures:
                try:
                    with target.gatherer.using_indexes():
                        step(target)
                except BuildkitError as error:
                    if not self._is_several:
                        raise
                    self._context.warn(f"{name} has failed. The other targets go on.")
                    self._failures[name] = error
                    del self.targets[name]

    def align(self) -> bool:
        """Give the targets the same releases where possible. Return whether any plan changed."""
        gatherers = {name: each.gatherer for name, each in self.targets.items()}
        return self._aligner.align({k: it for k, it in gatherers.items() if not it.failures})

    def unchecked(self) -> dict[str, _Target]:
        return {
            name: it for name, it in self.targets.items() if it.checked is not it.gatherer.house
        }

    def check_names(self, settings: WheelhouseSettings) -> None:
        """Fail if an option names a package that no set has, and warn of idle settings.

        That waits until every set is known, which may take a build.
        """
        houses = [each.gatherer.house for each in self.targets.values()]
        names = {name for house in houses for name in house.versions}
        unbuilt = [each.name for house in houses for each in house.packages if not each.version]
        if unbuilt and settings.why and not any(each.why for each in houses):
            cause = f"Only a build of {unbuilt[0]} can tell whether it needs {settings.why}."
            raise InputError(cause, "Make the set first.")
        if self._failures or unbuilt:
            return
        self._upgrade.check_names(names.union(*(it.versions for it in self._lock.sets.values())))
        anywhere = names.union(*(each.versions for each in self._others))
        for option, given, known in (
            ("--why", [] if settings.why is None else [settings.why], names),
            ("--build", settings.build, anywhere),
            ("--take", settings.take, anywhere),
        ):
            for name in (each for each in given if canonicalize_name(each) not in known):
                cause = f"{option} names {name}, which is not in the set."
                raise InputError(cause, suggest(name, known))
        for line in (it for each in self.targets.values() for it in each.gatherer.request.wanted):
            if line.is_locked and self._upgrade.covers(line.requirement.name):
                self._context.warn(
                    f"The releases in {line.where} stay. Its own tool upgrades them."
                )
        built = {name for house in (*houses, *self._others) for name in house.builds}
        for name in sorted(settings.package_settings.keys() - built):
            why = f"its published wheel is used. --build {name} builds it"
            why = why if name in anywhere else "the set has no such package"
            self._context.warn(f"[tool.buildkit.package.{name}] has no effect: {why}.")

    def result(self, house_of: Callable[[_Target], Wheelhouse]) -> Wheelhouses:
        """Return each target's set, with what has changed since its earlier one."""
        houses = {}
        for name, target in self.targets.items():
            house = house_of(target)
            changes = changes_since(target.earlier, house) if target.earlier else ()
            houses[name] = replace(house, changes=changes)
        return Wheelhouses(houses, self._failures)


def _naming_target(context: Context, name: str) -> Context:
    """Return a context whose steps and remarks start with the target's name."""

    def listen(event: Event) -> None:
        is_named = event.kind in ("step", "note", "warning")
        context.emit(replace(event, message=f"{name}: {event.message}") if is_named else event)

    return replace(context, listener=listen)


def _plan(target: _Target) -> None:
    gatherer, settings = target.gatherer, target.gatherer.request.settings
    if not settings.dry_run:  # so that an emptied cache costs no build
        records = (target.earlier, target.folder.earlier, target.incomplete.earlier)
        for record in filter(None, records):
            gatherer.store.adopt(record)
    has_plan = settings.is_locked or gatherer.reuse_plan(from_cache=gatherer.context.offline)
    if settings.why is not None or not has_plan:  # only the resolver can explain
        gatherer.plan()


def _as_plan(target: _Target) -> Wheelhouse:
    gatherer = target.gatherer
    house = replace(gatherer.house.untested(), folder=target.folder.path)
    return house if gatherer.has_planned else gatherer.store.with_downloads(house)


def _check(target: _Target, own_test: Command | None) -> None:
    """Audit and test the set, unless the folder holds it already. Fail if a file is in the way."""
    gatherer, folder, request = target.gatherer, target.folder, target.gatherer.request
    folder.check_rivals(
        gatherer.house, supported_tags(request.target.python, request.target.platforms)
    )
    if (same := folder.holding(gatherer.house)) and _needs_no_checks(same, request):
        gatherer.house = target.checked = same
        return
    folder.check({each.wheel: each.sha256 for each in gatherer.house.packages if each.wheel})
    if not gatherer.failures:
        folder.check_target(gatherer.house)
    with _keeping_what_is_ready(target):
        gatherer.audit()
        if request.settings.test:
            gatherer.test(own_test)
    gatherer.remember()
    target.checked = gatherer.house


def _needs_no_checks(house: Wheelhouse, request: WheelhouseRequest) -> bool:
    """Return whether a set has already passed every check that this run would make.

    A record cannot tell whether the user's test command or a recipe's smoke test has changed.
    """
    settings = request.settings
    has_own_recipe = any(request.has_own_recipe(each.name) for each in house.packages)
    is_tested = house.fully_tested and settings.test_command is None and not has_own_recipe
    return house.is_audited and (is_tested or not settings.test)


@contextmanager
def _keeping_what_is_ready(target: _Target) -> Iterator[None]:
    """If the block fails, put the wheels that are ready into the folder for incomplete sets."""
    try:
        yield
    except BuildkitError as error:
        target.incomplete.publish(target.gatherer.house, target.gatherer.wheels)
        folder = target.folder
        kept = f" The earlier set in {folder.path} is as it was." if folder.earlier else ""
        left = (
            f"No wheelhouse was written.{kept} What is ready lies in {target.incomplete.path}, "
            "and the same command goes on from there."
        )
        fix = f"{as_package_advice(error.cure, 'NAME')}\n{left}"
        raise type(error)(error.cause, fix.strip()) from None


def _publish(target: _Target) -> None:
    gatherer = target.gatherer
    if not gatherer.house.complete:
        house = replace(gatherer.house, complete=True)
        gatherer.house = target.folder.publish(house, gatherer.wheels)
    elif not (gatherer.pins.upgrade or gatherer.request.settings.is_locked):
        gatherer.context.note("Nothing has changed. --upgrade looks for newer releases.")
    target.incomplete.clear()
