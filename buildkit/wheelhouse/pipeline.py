"""Every step from requirements to a wheelhouse, in order.

1 read, 2 resolve and plan, 3 take, repair or build, 4 audit and test together, 5 output
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from textwrap import indent

from buildkit.builder.settings import Settings
from buildkit.core.context import Context, fingerprint, without_repeats
from buildkit.core.errors import (
    BuildkitError,
    InputError,
    from_os_error,
)
from buildkit.core.files import output_folder, write_if_changed
from buildkit.index.request import supported_tags
from buildkit.network import settings
from buildkit.sandbox.install import split_requests
from buildkit.sandbox.wheels import python_for
from buildkit.target.load import load_profile
from buildkit.target.policy import PYTHON_LIBRARIES
from buildkit.target.profile import ProfileRef
from buildkit.toolchain.python import choose_python
from buildkit.wheelhouse.make import RELOCK, Workshop, normalised
from buildkit.wheelhouse.output import REQUIREMENTS_FILE, Folder
from buildkit.wheelhouse.plan import plan_packages
from buildkit.wheelhouse.record import Package, Wheelhouse, own_version, read_record
from buildkit.wheelhouse.request import Choices, Order, read_order, without_secrets
from buildkit.wheelhouse.store import Supply
from buildkit.wheelhouse.summary import table
from buildkit.wheelhouse.test import OwnTest, prove

INCOMPLETE = "incomplete"
"""The subfolder that gets what a failed run has made."""


def make_wheelhouse(
    requirements: Sequence[str | Path] = (),
    profile: ProfileRef = "host",
    *,
    requirement_files: Sequence[str | Path] = (),
    constraint_files: Sequence[str | Path] = (),
    output: Path | str = "wheelhouse",
    python: str | None = None,
    compute: str | None = None,
    newest: bool = False,
    build: Sequence[str] = (),
    take: Sequence[str] = (),
    provided: Sequence[str] = (),
    ignore_hashes: bool = False,
    allow_missing_extensions: bool = False,
    allow_host_compiler: bool = False,
    allow_unpinned_downloads: bool = False,
    test: bool = True,
    test_command: str | None = None,
    test_requirements: Sequence[str] = (),
    jobs: int | None = None,
    upgrade: bool = False,
    locked: bool = False,
    lock: Path | None = None,
    dry_run: bool = False,
    context: Context | None = None,
) -> Wheelhouse:
    """Gather wheels of all that the requirements need, and show that they work on the target.

    They reach `output` only once all of them have passed. With `dry_run` the result is the plan,
    and nothing is compiled or written.
    """
    context = context or Context()
    own = OwnTest.parse(test_command, test_requirements) if test_command is not None else None
    if (own and not test) or (upgrade and (locked or lock)):
        both = "--upgrade and --locked" if upgrade else "--test-command and --no-test"
        raise InputError(f"{both} contradict each other.", "Leave one of them out.")

    # 1. What is asked, and what an earlier run has decided about it.
    choices = Choices(compute, newest, build, take, tuple(provided), ignore_hashes)
    target = load_profile(profile, compute=compute)
    path = Path(output).resolve() if dry_run else output_folder(Path(output))
    context = context.writing_to(path)
    with context.lock(f"wheelhouse-{fingerprint(path)}"):
        folder, incomplete = Folder(path), Folder(path / INCOMPLETE)
        folder.check()
        pinned = _read_lock(lock or folder.record_file) if locked or lock else None
        version = choose_python(target, python or (pinned.python if pinned else None))
        order = read_order(
            target, version, choices, requirements, requirement_files, constraint_files
        )
        template = Settings(
            "",
            profile,
            python=version,
            provided=provided,
            test=False,
            jobs=jobs,
            allow_missing_extensions=allow_missing_extensions,
            allow_host_compiler=allow_host_compiler,
            allow_unpinned_downloads=allow_unpinned_downloads,
        )
        with _open_workshop(context, order, template, locked=bool(pinned)) as shop:
            records = [] if upgrade else [incomplete.earlier, folder.earlier]
            if pinned:
                house = _check_lock(pinned, order)
            else:
                house = _earlier(shop, records, cached=context.offline) or _plan(shop)  # step 2
            if dry_run:
                return replace(_unproven(house), folder=path)

            # 3. Each package's wheel.
            for earlier in filter(None, records):
                shop.supply.adopt(earlier)
            house, failures = _make_wheels(shop, house)
            folder.check_rivals(house, supported_tags(order.target.python, order.target.platforms))
            same = folder.holding(house)
            if same and same.is_audited and (same.fully_tested or not test) and not own:
                context.note("Nothing has changed. --upgrade looks for newer releases.")
                incomplete.clear()
                return same
            wheels = {each.name: shop.path(each) for each in house.packages if each.wheel}
            folder.check({each.wheel: each.sha256 for each in house.packages if each.wheel})
            if not failures:
                folder.check_target(house)
            try:
                _raise_failed_builds(failures)
                # 4. The audit and the test of the whole.
                house = _audited(shop, house)
                _remember(shop, house)
                proof = prove(shop.context, order, house.packages, wheels, own) if test else None
            except BuildkitError as error:
                incomplete.publish(house, wheels)
                raise type(error)(error.cause, f"{error.cure}\n{_state(folder)}".strip()) from None

            # 5. The output.
            if proof:
                house = replace(house, test=proof.summary, fully_tested=proof.is_full)
            house = folder.publish(replace(house, complete=True), wheels)
            incomplete.clear()
            return house


def wheels_for(
    files: Sequence[str | Path],
    profile: ProfileRef,
    *,
    requirements: Sequence[str | Path] = (),
    python: str | None = None,
    pins: Mapping[str, str] | None = None,
    context: Context,
) -> tuple[list[Path], str]:
    """The audited wheels, in the cache, of the files and `requirements`, and their Python.

    Wheel files among those are used as they are, and come first. `pins` gives some versions.
    """
    target, (given, wanted) = load_profile(profile), split_requests(requirements)
    version, names = python_for(given, target, python), [each.name for each in given]
    arguments: list[str | Path] = [*(each.path for each in given), *map(str, wanted)]
    choices = Choices(
        take=names, provided=tuple(PYTHON_LIBRARIES)
    )  # in the sandbox and in a bundle
    order = read_order(target, version, choices, arguments, files).pinned(pins or {})
    template = Settings("", profile, python=version, test=False)
    with _open_workshop(context, order, template, locked=False) as shop:
        house = _earlier(shop, [], cached=True) or _plan(shop)
        made, failures = _make_wheels(shop, house)
        _raise_failed_builds(failures)
        if not made.is_audited:
            _remember(shop, _audited(shop, made))
        others = [shop.path(each) for each in made.packages if each.name not in names]
        return [*(each.path for each in given), *others], version


@contextmanager
def _open_workshop(
    context: Context, order: Order, template: Settings, *, locked: bool
) -> Iterator[Workshop]:
    context = replace(context, listener=without_repeats(context.listener))
    with context.scratch() as scratch, settings.overriding(order.sources):
        yield Workshop(context, order, Supply(context, order, scratch), scratch, template, locked)


def _read_lock(path: Path) -> Wheelhouse:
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


def _check_lock(pinned: Wheelhouse, order: Order) -> Wheelhouse:
    now, then = set(order.terms()), set(map(without_secrets, pinned.request))
    if now == then:
        order.check_uv_sources(pinned.packages)
        return replace(pinned, request=order.terms())
    lines = [f"only now: {each}" for each in sorted(now - then)]
    lines += [f"only in the lock: {each}" for each in sorted(then - now)]
    raise InputError(
        "The lock file does not match:\n" + indent("\n".join(lines), "    "),
        f"Undo the change, or accept it with {RELOCK}.",
    )


def _cached_record(shop: Workshop) -> Path:
    return shop.supply.store / f"{fingerprint(shop.order.terms())}.json"


def _remember(shop: Workshop, house: Wheelhouse) -> None:
    write_if_changed(_cached_record(shop), house.as_text())


def _earlier(
    shop: Workshop, records: Sequence[Wheelhouse | None], *, cached: bool
) -> Wheelhouse | None:
    """The first record of the same request. Offline, it may be from other indexes."""
    with suppress(InputError):
        records = [*records, *([read_record(_cached_record(shop))] if cached else ())]
    terms, indexes = shop.order.terms(), shop.order.indexes()
    for each in filter(None, records):
        # A release that failed to build may have been fixed since.
        is_current = shop.context.offline or (each.indexes == indexes and each.has_all_wheels)
        if each.packages and is_current and set(map(without_secrets, each.request)) == set(terms):
            shop.order.check_uv_sources(each.packages)
            return replace(each, request=terms)
    return None


def _plan(shop: Workshop, earlier: Sequence[Package] = ()) -> Wheelhouse:
    order, packages = shop.order, plan_packages(shop, earlier)
    return Wheelhouse(
        order.profile.name, order.target.python, order.terms(), order.indexes(), tuple(packages)
    )


def _make_wheels(shop: Workshop, house: Wheelhouse) -> tuple[Wheelhouse, dict[str, BuildkitError]]:
    """Return the set with its wheels, and each package's failure, which stops no other.

    The plan is redone if a wheel shows what the plan did not know: other requirements than its
    source stated, or that it was built for another NumPy.
    """
    while True:
        unknown = [each for each in house.packages if not each.version]
        builds = [it for it in unknown or house.packages if it.action == "build" and not it.wheel]
        if builds:
            shop.context.note(f"The plan is:\n{indent(table(house.packages), '  ')}")
        made, failures, is_surprising, number = {}, {}, False, 0
        for package in _parents_first(house.packages):
            if package in builds:
                number += 1
                shop.context.step(f"Building {package} ({number} of {len(builds)})")
            try:
                new = package if unknown and package not in builds else shop.make(package)
            except (BuildkitError, OSError) as raised:
                error = from_os_error(raised) if isinstance(raised, OSError) else raised
                shop.context.warn(f"{package} failed. The other packages go on.")
                failures[str(package)] = error
                made[package] = replace(package, wheel="", sha256="", error=error.cause)
                continue
            made[package] = replace(new, error="")
            shop.supply.made += [shop.path(new)] if new.wheel else []
            if (new.version, normalised(new.requires)) != (
                package.version,
                normalised(package.requires),
            ):
                if shop.locked:
                    cause = f"The lock file does not match: {new} now has other requirements."
                    raise InputError(cause, f"Undo the change, or accept it with {RELOCK}.")
                is_surprising = True
        if (packages := tuple(made[each] for each in house.packages)) != house.packages:
            house = replace(house, packages=packages, audited_by="")
        shop.order.check_uv_sources(packages, shop.checkouts)
        if failures or not (is_surprising or _has_new_numpy_conflict(shop, house)):
            return _unproven(house), failures
        shop.context.note("The wheels tell more than the plan knew, so the plan is redone.")
        house = _plan(shop, () if is_surprising else house.packages)


def _unproven(house: Wheelhouse) -> Wheelhouse:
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


def _has_new_numpy_conflict(shop: Workshop, house: Wheelhouse) -> bool:
    """Whether a wheel that no plan has seen cannot use the set's NumPy, and no lock fixes that."""
    if shop.locked or house.is_audited:
        return False
    seen = set(shop.numpy_limits)
    shop.audit(house.packages)
    return any(each.origin not in seen for each, _ in shop.numpy_conflicts(house.packages))


def _raise_failed_builds(failures: Mapping[str, BuildkitError]) -> None:
    if failures:
        blocks = [f"{name} failed:\n{indent(str(it), '  ')}" for name, it in failures.items()]
        raise type(next(iter(failures.values())))("\n".join(blocks))


def _audited(shop: Workshop, house: Wheelhouse) -> Wheelhouse:
    shop.check_together(house.packages)
    return replace(house, findings=shop.audit(house.packages), audited_by=own_version())


def _state(folder: Folder) -> str:
    kept = f" The earlier set in {folder.path} is as it was." if folder.earlier else ""
    return (
        f"No wheelhouse was written.{kept} What is ready lies in {folder.path / INCOMPLETE}, and "
        "the same command goes on from there."
    )
