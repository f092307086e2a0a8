"""The steps from wheels to a bundle that Occlum or Gramine can take, in the order of running."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.audit import Report, audit_paths
from buildkit.binary.wheel import GIVEN, Wheel
from buildkit.bundle import checks, enclave, stage
from buildkit.bundle.application import Application
from buildkit.bundle.record import Bundle, check_unmodified, read_pins, write_record
from buildkit.bundle.settings import BundleSettings
from buildkit.bundle.simulate import RunOptions
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import inside, work_in_progress
from buildkit.core.ledger import Input, Ledger
from buildkit.core.options import takes_fields_of
from buildkit.recipe import catalog
from buildkit.sandbox.imports import import_script
from buildkit.sandbox.install import choose_packages, split_requests
from buildkit.sandbox.sandbox import open_sandbox
from buildkit.target.load import load_profile
from buildkit.target.profile import Profile, ProfileRef
from buildkit.wheelhouse.pipeline import wheels_for


@dataclass(frozen=True, kw_only=True)
class _Arguments(BundleSettings):
    context: Context | None = None


@takes_fields_of(_Arguments, ProfileRef=ProfileRef)
def bundle_wheels(settings: _Arguments) -> Bundle:
    """Write `output`/bundle, once its tree has passed the audit and run in the simulation.

    The host passes in the `host_variables` when it starts the enclave. With `debug`, it can read
    the enclave's memory.
    """
    context = (settings.context or Context()).writing_to(Path(settings.output))
    context = replace(context, recipes=(*settings.recipes, *context.recipes))

    # 1. Refuse all that can be refused before any work.
    run = enclave.run_options(settings, load_profile(settings.profile or "occlum"))
    if settings.upgrade and not settings.like:
        raise InputError("--upgrade keeps the pins of an earlier bundle.", "Name it with --like.")
    pins, was_wheelhouse = read_pins(settings.like)
    catalog.known_recipes(context.recipes)
    folder = checks.bundle_folder(settings.output)
    checks.check_settings(settings, run, folder)
    included = stage.list_included(context, settings.includes)
    enclave.check_request(context, settings, run, included)

    # Wheels that are only named get the newest dependencies, as from pip. If that NumPy does not
    # suit them, the steps run again with the wheelhouse's resolver, which heeds NumPy's ABI.
    if not (settings.requirement_files or was_wheelhouse):
        try:
            return _make_bundle(context, settings, run, included, pins, as_wheelhouse=False)
        except checks.NumpyMismatchError:
            if settings.like:
                raise
        context.note("The newest NumPy does not suit every package, so they are resolved again.")
    return _make_bundle(context, settings, run, included, pins, as_wheelhouse=True)


def _make_bundle(
    context: Context,
    settings: BundleSettings,
    run: RunOptions,
    included: Mapping[Path, Path],
    pins: Sequence[Input],
    *,
    as_wheelhouse: bool,
) -> Bundle:
    """Make the bundle under another name, and then put it in the place of any earlier one."""
    profile, folder = run.profile, checks.bundle_folder(settings.output)
    ledger = Ledger()
    if settings.like:
        fetched = frozenset(each for each in pins if each.group != GIVEN)
        commands = ("the same command without --like", "the same command with --upgrade")
        ledger = Ledger(fetched, *commands, settings.upgrade, context.warn)
    context = replace(context, ledger=ledger)

    # 2. Choose the wheels and the Python.
    requests: Sequence[str | Path] = [*map(Path, settings.wheels), *settings.requirements]
    python = settings.python
    if as_wheelhouse:
        requests, python = _resolve_as_wheelhouse(context, settings, profile, requests, pins)
    python, wheels, requirements = choose_packages(requests, profile, python)
    if not wheels:
        raise InputError("A bundle needs a wheel.", "Name one, or a requirements file with -r.")

    # 3. Install them on the target's libc.
    with (
        open_sandbox(context, profile, python, wheels, requirements) as sandbox,
        work_in_progress(folder.parent) as temporary,
    ):
        # 4. Stage the image's tree.
        context.step("Staging the image's files")
        new, root = temporary / "new", temporary / "new" / stage.ROOT
        file = settings.script or _smoke_test(context, wheels)
        script = file.read_bytes() if file else import_script(sandbox).encode()
        staged = stage.write_tree(context, sandbox, script, included, root)
        checks.check_numpy(staged, python)

        # 5. Audit it, run it, and measure what it takes.
        context.step("Auditing them")
        audit = _audit(staged, profile)
        name = _name(settings.script, wheels[0])
        application = Application(name, settings, new, staged, sandbox, is_import_test=not file)
        made = enclave.finish(context, application, run)
        bundle = Bundle(
            folder=folder,
            name=name,
            command=application.command,
            python=python,
            peak=made.peak,
            headroom=settings.headroom,
            resources=made.resources,
            audit=audit,
            cautions=made.cautions,
            test_result=made.test_result,
            inputs=tuple(sorted({*context.ledger.used, *(each.as_input() for each in wheels)})),
            debug=settings.debug,
            resolved_as_wheelhouse=as_wheelhouse,
            run_options=run,
        )
        write_record(new, bundle.to_json())

        # 7. Publish it.
        check_unmodified(folder)  # again, since the test may have taken an hour
        if folder.exists():
            folder.rename(temporary / "old")
        new.rename(folder)
    return bundle


def _resolve_as_wheelhouse(
    context: Context,
    settings: BundleSettings,
    profile: Profile,
    requests: Sequence[str | Path],
    earlier: Sequence[Input],
) -> tuple[list[Path], str]:
    """Return the whole set's wheels and their Python.

    With --like they are held to those of the earlier bundle, but for the user's own wheel files.
    """
    own = {each.project for each in split_requests(requests)[0]}
    pins = [each for each in earlier if each.group == GIVEN and each.name not in own]
    wheels, python = wheels_for(
        settings.requirement_files,
        profile,
        requests,
        python=settings.python,
        pins={each.name: each.version for each in pins},
        context=replace(context, ledger=Ledger()),
    )
    if settings.like:
        resolved = (each.as_input() for each in split_requests(wheels)[0])
        locked = replace(context.ledger.aside(), pinned=frozenset(pins))
        locked.record(each for each in resolved if each.name not in own)
    return wheels, python


def _smoke_test(context: Context, wheels: Sequence[Wheel]) -> Path | None:
    """Return the smoke test of the first wheel that has a recipe."""
    recipes = (catalog.recipe_for_distribution(wheel.project, context.recipes) for wheel in wheels)
    return next((each.smoke_test for each in recipes if each), None)


def _audit(staged: stage.Staged, profile: Profile) -> Report:
    """Audit the tree, and fail on any error."""
    on_search_path = [path.name for path in inside(staged.root, stage.LIBRARIES).glob("*.so*")]
    report = audit_paths([staged.root], profile=profile, provided=on_search_path)
    report.raise_errors(f"These files will not work on {profile.name}:", "No bundle was written.")
    return report


def _name(script: Path | None, wheel: Wheel) -> str:
    """Return a name for the image that is safe as a file's name and as an argument."""
    return re.sub(r"[^\w.-]|^[.-]", "_", script.stem if script else wheel.project, flags=re.ASCII)
