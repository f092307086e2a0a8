"""Every step from requirements to a wheelhouse, in order.

1 read, 2 resolve and plan, 3 take, repair or build, 4 audit and test together, 5 output
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from textwrap import indent

from buildkit.builder.settings import Settings
from buildkit.core import network
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import (
    BuildkitError,
    CheckFailedError,
    InputError,
    from_os_error,
)
from buildkit.core.events import without_repeats
from buildkit.core.files import output_folder, write_if_changed
from buildkit.sandbox.dependencies import split_requests
from buildkit.sandbox.system import WITH_EVERY_PYTHON
from buildkit.sandbox.wheels import python_for
from buildkit.targets.loading import load_profile
from buildkit.targets.profile import ProfileRef
from buildkit.toolchain.pythons import choose_python
from buildkit.wheelhouse.folder import Folder
from buildkit.wheelhouse.order import Choices, Order, read_order
from buildkit.wheelhouse.planning import plan_packages
from buildkit.wheelhouse.proving import OwnTest, prove
from buildkit.wheelhouse.record import Wheelhouse, read_record
from buildkit.wheelhouse.supply import Supply
from buildkit.wheelhouse.text import table
from buildkit.wheelhouse.workshop import RELOCK, Workshop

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
    with context.lock(f"wheelhouse-{fingerprint(path)}"):
        folder, incomplete = Folder(path), Folder(path / INCOMPLETE)
        folder.check()
        pinned = _read_lock(lock or folder.record_file) if locked or lock else None
        version = choose_python(target, python or (pinned.python if pinned else None))
        order = read_order(
            target, version, choices, requirements, requirement_files, constraint_files
        )
        template = Settings("", profile, python=version, provided=provided, test=False, jobs=jobs)
        with _open_workshop(context, order, template, locked=bool(pinned)) as shop:
            records = [] if upgrade else [incomplete.earlier, folder.earlier]
            if pinned:
                house = _check_lock(pinned, order)
            else:
                house = _earlier(shop, records, cached=context.offline) or _plan(shop)  # step 2
            if dry_run:
                return replace(house, complete=False, test=None, files={}, folder=path)

            # 3. Each package's wheel.
            for earlier in filter(None, records):
                shop.supply.adopt(earlier)
            house, failures = _make_wheels(shop, house)
            if (same := folder.holding(house)) and (same.test or not test) and not own:
                context.note("Nothing has changed. --upgrade looks for newer releases.")
                incomplete.clear()
                return same
            wheels = {each.name: shop.path(each) for each in house.packages if each.wheel}
            folder.check({each.wheel: each.sha256 for each in house.packages if each.wheel})
            try:
                _raise_failed_builds(failures)
                # 4. The audit and the test of the whole.
                house = _audited(shop, house)
                _remember(shop, house)
                summary = prove(shop.context, order, house.packages, wheels, own) if test else None
            except BuildkitError as error:
                incomplete.publish(house, wheels)
                raise type(error)(error.cause, f"{error.cure}\n{_state(folder)}".strip()) from None

            # 5. The output.
            house = folder.publish(replace(house, complete=True, test=summary), wheels)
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
    choices = Choices(take=names, provided=(WITH_EVERY_PYTHON,))  # in the sandbox and in a bundle
    order = read_order(target, version, choices, arguments, files).pinned(pins or {})
    template = Settings("", profile, python=version, test=False)
    with _open_workshop(context, order, template, locked=False) as shop:
        house = _earlier(shop, [], cached=True) or _plan(shop)
        made, failures = _make_wheels(shop, house)
        _raise_failed_builds(failures)
        if made.packages != house.packages:
            _remember(shop, _audited(shop, made))
        others = [shop.path(each) for each in made.packages if each.name not in names]
        return [*(each.path for each in given), *others], version


@contextmanager
def _open_workshop(
    context: Context, order: Order, template: Settings, *, locked: bool
) -> Iterator[Workshop]:
    context = replace(context, listener=without_repeats(context.listener))
    with context.scratch() as scratch, network.overriding(order.sources):
        yield Workshop(context, order, Supply(context, order, scratch), scratch, template, locked)


def _read_lock(path: Path) -> Wheelhouse:
    if not path.is_file():
        raise InputError(
            f"There is no lock file {path}.",
            f"Name an earlier run's wheelhouse.json with --lock-file, or write one with {RELOCK}.",
        )
    if not (record := read_record(path)).complete:
        raise InputError(f"{path} is from a run that failed.", f"Finish it with {RELOCK}.")
    return record


def _check_lock(pinned: Wheelhouse, order: Order) -> Wheelhouse:
    now, then = set(order.terms()), set(pinned.request)
    if now == then:
        return pinned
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
        # A release that failed to build may have been mended since.
        is_whole = all(package.wheel for package in each.packages)
        is_current = shop.context.offline or (each.indexes == indexes and is_whole)
        if each.request == terms and is_current:
            return each
    return None


def _plan(shop: Workshop) -> Wheelhouse:
    order, supply = shop.order, shop.supply
    packages = plan_packages(shop.context, order, supply, shop)
    indexes = "" if supply.indexes.report_skipped(vouched=False) else order.indexes()
    return Wheelhouse(
        order.profile.name, order.target.python, order.terms(), indexes, tuple(packages)
    )


def _make_wheels(shop: Workshop, house: Wheelhouse) -> tuple[Wheelhouse, dict[str, BuildkitError]]:
    """A failure stops no other package. If a build's wheel belies its source, we plan again."""
    while True:
        unknown = [each for each in house.packages if not each.version]
        builds = [it for it in unknown or house.packages if it.action == "build" and not it.wheel]
        if builds:
            shop.context.note(f"The plan is:\n{indent(table(house.packages), '  ')}")
        made, failures, is_surprising = [], {}, False
        for package in house.packages:
            if package in builds:
                number = builds.index(package) + 1
                shop.context.step(f"Building {package} ({number} of {len(builds)})")
            try:
                new = package if unknown and package not in builds else shop.make(package)
            except (BuildkitError, OSError) as raised:
                error = from_os_error(raised) if isinstance(raised, OSError) else raised
                shop.context.warn(f"{package} failed. The other packages go on.")
                failures[str(package)] = error
                made.append(replace(package, wheel="", sha256="", error=error.cause))
                continue
            made.append(replace(new, error=""))
            if (new.version, new.requires) != (package.version, package.requires):
                if shop.locked:
                    cause = f"The lock file does not match: {new} now has other requirements."
                    raise InputError(cause, f"Undo the change, or accept it with {RELOCK}.")
                is_surprising = True
        if failures or not is_surprising:
            unproven = replace(house, complete=False, test=None, files={})
            return replace(unproven, packages=tuple(made)), failures
        shop.context.note("The new wheels tell more than their sources did, so the plan is redone.")
        house = _plan(shop)


def _raise_failed_builds(failures: Mapping[str, BuildkitError]) -> None:
    if failures:
        blocks = [f"{name} failed:\n{indent(str(it), '  ')}" for name, it in failures.items()]
        raise type(next(iter(failures.values())))("\n".join(blocks))


def _audited(shop: Workshop, house: Wheelhouse) -> Wheelhouse:
    findings = shop.audit(house.packages)
    errors = [
        f"{name}: {each}"
        for name in shop.faults(house.packages)
        for each in findings[name]
        if each.severity == "error"
    ]
    if errors:
        cause = "\n".join([f"These wheels will not work together on {house.profile}:", *errors])
        raise CheckFailedError(cause, "--take NAME accepts a wheel whatever the audit finds.")
    return replace(house, findings=findings)


def _state(folder: Folder) -> str:
    kept = f" The earlier set in {folder.path} is as it was." if folder.earlier else ""
    return (
        f"No wheelhouse was written.{kept} What is ready lies in {folder.path / INCOMPLETE}, and "
        "the same command goes on from there."
    )
