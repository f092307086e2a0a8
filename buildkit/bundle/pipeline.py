"""The steps from requirements and an application to a bundle, in the order in which they run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.audit import Report
from buildkit.binary.wheel import GIVEN, Wheel
from buildkit.bundle import checks, enclave, ordinary, portable, stage
from buildkit.bundle.application import Application
from buildkit.bundle.formats import FORMATS
from buildkit.bundle.licences import write_sbom_and_licences
from buildkit.bundle.record import RECORD_FILE, Bundle, BundleFolder, Earlier, read_earlier
from buildkit.bundle.settings import BundleSettings
from buildkit.bundle.simulate import RunOptions
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, inside, make_writable, work_in_progress
from buildkit.core.ledger import Input, Ledger, Upgrade
from buildkit.core.options import takes_fields_of
from buildkit.recipe import catalog
from buildkit.records.lockfile import changes_between
from buildkit.sandbox.imports import import_script
from buildkit.sandbox.install import as_whole_set, choose_packages, python_for, split_requests
from buildkit.sandbox.sandbox import Sandbox, open_sandbox
from buildkit.sandbox.system import PREFIX
from buildkit.target.load import load_profile
from buildkit.target.profile import Profile, ProfileRef
from buildkit.toolchain.python import choose_python, own_release
from buildkit.wheelhouse.pipeline import make_wheelhouse, wheels_for
from buildkit.wheelhouse.readers.project_files import stated_python


@dataclass(frozen=True, kw_only=True)
class _Arguments(BundleSettings):
    context: Context | None = None


@dataclass(frozen=True)
class _Request:
    """The settings, and what has been made of them before any work."""

    settings: BundleSettings
    profile: Profile
    place: BundleFolder
    earlier: Earlier
    included: Mapping[Path, Path]
    used_excludes: set[str]
    script: str | None
    """The path in the tree of the script that starts, if any does."""
    run: RunOptions | None
    """Set for an enclave."""


@takes_fields_of(_Arguments, ProfileRef=ProfileRef)
def bundle_wheels(settings: _Arguments) -> Bundle:
    """Write `output`/bundle, and the file that `archive` asks for, once they pass audit and test.

    With `dry_run` the result is the plan, and nothing is written. For an enclave, the host passes
    in the `host_variables` when it starts it, and with `debug` can read its memory.
    """
    context = (settings.context or Context()).writing_to(Path(settings.output))
    context = replace(context, recipes=(*settings.recipes, *context.recipes))

    # 1. Refuse all that can be refused before any work.
    request = _read_request(context, settings)
    if settings.dry_run:
        return _plan(context, request)

    # An enclave's wheels that are only named get the newest dependencies, as from pip. If that
    # NumPy does not suit them, the steps run again with the wheelhouse's resolver.
    if request.run and not (settings.requirement_files or request.earlier.resolved_as_wheelhouse):
        try:
            return _make_bundle(context, request, as_wheelhouse=False)
        except checks.NumpyMismatchError:
            if settings.is_exact:
                raise
        context.note("The newest NumPy does not suit every package, so they are resolved again.")
    return _make_bundle(context, request, as_wheelhouse=True)


def choose_profile(context: Context, settings: BundleSettings) -> Profile:
    """Return the bundle's target, on which --as has a say."""
    if settings.archive is None:
        return load_profile(settings.profile or "occlum", python=settings.python)
    if settings.archive not in FORMATS:
        raise InputError(
            f"There is no format '{settings.archive}'.", f"Give --as one of {', '.join(FORMATS)}."
        )
    return FORMATS[settings.archive].choose_profile(context, settings)


def _read_request(context: Context, settings: BundleSettings) -> _Request:
    settings = replace(settings, archive=settings.archive and settings.archive.lower())
    profile, earlier = choose_profile(context, settings), read_earlier(settings.like)
    run = enclave.run_options(settings, profile) if checks.is_enclave(profile) else None
    catalog.known_recipes(context.recipes)
    output = Path(settings.output)
    folder = output.resolve() / "bundle" if settings.dry_run else checks.bundle_folder(output)
    checks.check_settings(settings, profile, folder)
    (place := BundleFolder(folder)).check_unmodified()
    included, used_excludes = stage.list_included(context, settings.includes, settings.excludes)
    if run:
        run, included = enclave.check_request(context, settings, run, included)
    else:
        ordinary.check_request(context, settings)
    settings = replace(settings, backport=settings.backport and earlier.backport)
    profile, script = run.profile if run else profile, None
    if run or settings.has_entry_point:  # an enclave with no entry point runs its test
        script = stage.place_of_script(settings, included, in_enclave=bool(run))
    earlier = earlier if settings.like else _pins_in_folder(settings, profile, folder)
    return _Request(settings, profile, place, earlier, included, used_excludes, script, run)


def _pins_in_folder(settings: BundleSettings, profile: Profile, folder: Path) -> Earlier:
    """Return the packages of the bundle that is about to be replaced, if it has the same target."""
    earlier = read_earlier(record if (record := folder / RECORD_FILE).is_file() else None)
    if earlier.profile != profile.name:
        return Earlier()
    python = python_for(split_requests(_requests(settings))[0], profile, settings.python)
    if earlier.python != python and (settings.python or not settings.requirement_files):
        return Earlier()
    return Earlier(tuple(each for each in earlier.inputs if each.kind in ("python", "source")))


def _plan(context: Context, request: _Request) -> Bundle:
    """Return what would go into the bundle."""
    settings, profile = request.settings, request.profile
    given, wanted = split_requests(_requests(settings))
    python = python_for(given, profile, settings.python)
    versions = {it.name: it.version for it in request.earlier.inputs if it.kind == "python"}
    if not settings.is_exact and (given or wanted or settings.requirement_files):
        if not (given or settings.python):
            python = choose_python(profile, stated_python(settings.requirement_files))
        with context.scratch() as scratch:
            house = make_wheelhouse(
                [*(each.path for each in given), *map(str, wanted)],
                profile,
                requirement_files=settings.requirement_files,
                take=[each.project for each in given],
                python=own_release(context, python, profile),
                backport=settings.backport,
                pins=versions,
                upgrade=settings.upgrade,
                upgrade_packages=settings.upgrade_packages,
                output=scratch,
                dry_run=True,
                context=context,
            )
        versions = {each.name: each.version or "?" for each in house.packages}
    name = _name(settings, given[0].project if given else next(iter(versions), ""))
    return Bundle(
        folder=request.place.path,
        name=name,
        profile=profile.name,
        python=python,
        packages=tuple(f"{project}=={version}" for project, version in sorted(versions.items())),
        included=tuple(path for path, source in request.included.items() if source.is_file()),
        archive=_archive(request, name),
        dry_run=True,
    )


def _make_bundle(context: Context, request: _Request, *, as_wheelhouse: bool) -> Bundle:
    """Make the bundle under another name, and then put it in the place of any earlier one."""
    settings, profile, run, pins = (
        request.settings,
        request.profile,
        request.run,
        request.earlier.inputs,
    )
    fetched = frozenset(each for each in pins if each.group != GIVEN)
    commands = ("the same command without --like", "the same command with --upgrade-package NAME")
    newer = Upgrade(settings.upgrade, settings.upgrade_packages)
    ledger = Ledger(newer=newer)
    if pins or settings.like:
        ledger = Ledger(fetched, *commands, not settings.is_exact, context.warn, newer=newer)
    context = replace(context, ledger=ledger)

    # 2. Choose the wheels and the Python.
    requests, python, resolved = _requests(settings), settings.python, None
    if as_wheelhouse and (requests or settings.requirement_files):
        files, python = _resolve_as_wheelhouse(context, settings, profile, requests, pins)
        resolved = as_whole_set(files)
    python, wheels, requirements = choose_packages(resolved or requests, profile, python)
    if not wheels and (run or not (settings.has_entry_point or settings.includes)):
        raise InputError("A bundle needs a wheel.", "Name one, or a requirements file with -r.")
    name = _name(settings, wheels[0].project if wheels else "")
    if archive := _archive(request, name):
        request.place.archives().check_replaceable(archive.name)

    # 3. Install them on the target's libc.
    with (
        open_sandbox(context, profile, python, wheels, requirements) as sandbox,
        work_in_progress(request.place.path.parent) as temporary,
    ):
        # 4. Stage the tree, and audit it.
        context.step("Staging and auditing the files")
        new = temporary / "new"
        test_file = None if settings.has_entry_point else _smoke_test(context, wheels)
        is_import_test = not (settings.has_entry_point or test_file)
        script = _entry_script(settings)
        if script is None and settings.test:
            script = test_file.read_bytes() if test_file else import_script(sandbox).encode()
        stage.write_application(request.included, root := new / stage.ROOT)
        if request.script and script is not None:
            inside(root, request.script).unlink(missing_ok=True)  # it may be included, read-only
            inside(root, request.script).write_bytes(script)
        staged, audit = _stage(context, request, sandbox, wheels, root)
        application = Application(
            name, settings, new, staged, sandbox, is_import_test, request.script
        )
        _check_entry_point(application)

        # 5. Add what starts it, and run it.
        runs_launcher = not settings.archive or FORMATS[settings.archive].runs_launcher
        bundle = Bundle(
            folder=request.place.path,
            name=name,
            profile=profile.name,
            python=python,
            command=application.command if runs_launcher else (),
            audit=audit,
            archive=archive,
            resolved_as_wheelhouse=as_wheelhouse,
            backport=settings.backport,
        )
        if run:
            made = enclave.finish(context, application, run)
            bundle = replace(
                bundle,
                **vars(made),
                headroom=settings.headroom,
                debug=run.production.debug,
                run_options=run,
            )
        else:
            ordinary.finish(context, application)
            if script is not None and settings.test and runs_launcher:
                bundle = replace(
                    bundle, test_result=ordinary.run_moved(context, application, script)
                )

        # 6. List what it holds, and publish it.
        inputs = tuple(sorted({*context.ledger.used, *(each.as_input() for each in wheels)}))
        _report_changes(context, pins, inputs)
        libc = run.libc_version if run else sandbox.system.version
        write_sbom_and_licences(context, application, inputs, libc)
        installed = sorted(application.packages.glob("*.dist-info"))
        packages = tuple(each.stem.replace("-", "==") for each in installed)
        return _publish(
            context, request.place, application, replace(bundle, inputs=inputs, packages=packages)
        )


def _report_changes(context: Context, earlier: Sequence[Input], inputs: Sequence[Input]) -> None:
    """Say which pins have moved. Fail if --upgrade-package names nothing that the bundle has."""
    context.ledger.newer.check_names({each.name for each in (*earlier, *inputs)})
    earlier = [each for each in earlier if each.kind != "source"]  # its wheel shows the change
    kinds = {each.kind for each in earlier}
    for change in changes_between(earlier, (each for each in inputs if each.kind in kinds)):
        context.note(str(change))


def _stage(
    context: Context, request: _Request, sandbox: Sandbox, wheels: Sequence[Wheel], root: Path
) -> tuple[stage.Staged, Report]:
    """Add Python and the packages to `root`, and return the tree with its audit."""
    excludes = request.settings.excludes
    if request.run:
        staged = stage.write_runtime(context, sandbox, root)
        checks.check_numpy(staged, sandbox.python)
        matched = stage.remove_excluded(root, excludes)
        stage.normalise_modes_and_times([root, *root.rglob("*")])
        audit = checks.audit(root, request.profile)
    else:
        staged, audit, matched = ordinary.stage_runtime(
            context, sandbox, wheels, excludes, root, request.place
        )
    for pattern in excludes:
        if pattern not in (*matched, *request.used_excludes):
            context.warn(f"--exclude {pattern} matches nothing.")
    return staged, audit


def _publish(
    context: Context, place: BundleFolder, application: Application, bundle: Bundle
) -> Bundle:
    """Write the archive and the record, and move both results into the output folder."""
    new, folder, archive = application.folder, bundle.folder, bundle.archive
    partial = new.with_name("archive")
    if archive:
        context.step(f"Writing {archive.name}")
        tested = FORMATS[str(application.settings.archive)].write(context, application, partial)
        bundle = replace(bundle, test_result=tested or bundle.test_result)
    place.check_unmodified()  # again, since the test may have taken an hour
    output = place.archives()
    archives = {**output.written, **({archive.name: file_digest(partial)} if archive else {})}
    for_next = {"archives": archives, "dependencies_key": application.staged.key}
    place.write_record(new, bundle.to_json() | for_next)
    if archive:
        output.check_replaceable(archive.name)
    if folder.exists():  # first, so that a failure leaves the earlier file with its record
        make_writable(folder)
        folder.rename(new.with_name("old"))
    if archive:
        partial.replace(archive)
    new.rename(folder)
    return bundle


def _requests(settings: BundleSettings) -> Sequence[str | Path]:
    return [*map(Path, settings.wheels), *settings.requirements]


def _archive(request: _Request, name: str) -> Path | None:
    kind = request.settings.archive
    return request.place.path.with_name(name + FORMATS[kind].suffix) if kind else None


def _entry_script(settings: BundleSettings) -> bytes | None:
    """Return the text of the script that starts, or None if the user has named no entry point."""
    if settings.module:
        start = f"runpy.run_module({settings.module!a}, run_name='__main__', alter_sys=True)"
    elif settings.console_script:
        path = f"os.path.join(sys.prefix, 'bin', {settings.console_script!a})"
        start = f"runpy.run_path({path}, run_name='__main__')"
    else:
        return settings.script.read_bytes() if settings.script else None
    return f"import os, runpy, sys\n\nif __name__ == '__main__':\n    {start}\n".encode()


def _check_entry_point(application: Application) -> None:
    """Fail if no package has the console script that is to start."""
    name, folder = application.settings.console_script, application.packages.parents[2] / "bin"
    scripts = sorted(it.name for it in folder.iterdir() if it.is_file() and _is_script(it))
    if name and name not in scripts:
        raise InputError(
            f"No package of the bundle has the console script '{name}'.",
            f"They have: {', '.join(scripts) or 'none'}.",
        )


def _is_script(file: Path) -> bool:
    with file.open("rb") as opened:
        return portable.without_trampoline(opened.read(1024)).startswith(f"#!{PREFIX}/".encode())


def _resolve_as_wheelhouse(
    context: Context,
    settings: BundleSettings,
    profile: Profile,
    requests: Sequence[str | Path],
    earlier: Sequence[Input],
) -> tuple[Sequence[str | Path], str]:
    """Return the whole set's wheels and their Python.

    They keep the earlier bundle's releases and commits, but for the user's own wheel files.
    --like insists on them.
    """
    own = {each.project for each in split_requests(requests)[0]}
    pins = [each for each in earlier if each.group == GIVEN and each.name not in own]
    wheels, python = wheels_for(
        settings.requirement_files,
        profile,
        requests,
        python=settings.python,
        backport=settings.backport,
        pins={each.name: each.version for each in pins},
        commits=[each for each in earlier if each.kind == "source"],
        context=context,
    )
    if settings.is_exact:
        resolved = (each.as_input() for each in split_requests(wheels)[0])
        locked = replace(context.ledger.aside(), pinned=frozenset(pins))
        locked.record(each for each in resolved if each.name not in own)
    return wheels, python


def _smoke_test(context: Context, wheels: Sequence[Wheel]) -> Path | None:
    """Return the smoke test of the first wheel that has a recipe."""
    recipes = (catalog.recipe_for_distribution(wheel.project, context.recipes) for wheel in wheels)
    return next((each.smoke_test for each in recipes if each), None)


def _name(settings: BundleSettings, project: str) -> str:
    """Return a name for the bundle that is safe as a file's name and as an argument."""
    started = (
        settings.script.stem if settings.script else settings.console_script or settings.module
    )
    handler = (settings.handler or "").rpartition(".")[0]
    return re.sub(r"[^\w.-]|^[.-]", "_", started or handler or project or "app", flags=re.ASCII)
