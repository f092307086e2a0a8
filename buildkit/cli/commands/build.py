"""The commands that compile a project for a target, or prepare for that."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from buildkit.builder.servers import DISTCC_PORT
from buildkit.cli.builds import DEFAULT_LOCK, BuildRequest, run_builds, with_settings
from buildkit.cli.options import (
    DEFAULT_OUTPUT,
    Format,
    FormatOption,
    OutputOption,
    UpgradeOption,
    UpgradePackageOption,
    option,
)
from buildkit.cli.output import print_result

if TYPE_CHECKING:
    from buildkit.builder.outputs import BuiltWheel
    from buildkit.builder.outputs.library import BuiltLibrary
    from buildkit.core.ledger import Input
    from buildkit.java.jni_jar import BuiltJar

EXAMPLES = """
    buildkit wheel xgboost --profile manylinux_2_17
    buildkit wheel ./my-project --profile cluster.toml --python 3.12 -v
    buildkit build libxgboost --profile manylinux_2_17
    buildkit build libnd4j --profile manylinux_2_17 --jar
    buildkit lock catboost --profile occlum
    buildkit lock catboost --profile occlum --upgrade-package numpy
    buildkit fetch catboost --profile occlum --locked
    buildkit worker catboost --listen 10.0.0.5 --allow 10.0.0.0/24
"""


DryRunOption = Annotated[bool, option("--dry-run", "Print the plan and stop.")]


@with_settings(without=["as_library", "jar"])
def wheel_command(
    request: BuildRequest,
    output: OutputOption = DEFAULT_OUTPUT,
    dry_run: DryRunOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Build a wheel for the target, audit it and test it there."""
    from buildkit.builder.outputs.wheel import WheelOutput

    run_builds(request, WheelOutput(), output, output_format, dry_run, "wheels", _wheel_lines)


def _check_lines(built: "BuiltWheel") -> list[str]:
    """Return the lines that tell how a build's audit and test went."""
    lines = [f"audit: passed for {built.plan.profile.name}"]
    for artifact in built.audit.artifacts:
        lines += [f"  {each.severity}: {each.file}: {each.message}" for each in artifact.findings]
    lines += [f"accepted: {each.splitlines()[0]}" for each in built.accepted]
    lines += [f"tuned: {built.plan.describe_tuning()}"] if built.plan.untuned else []
    lines += ["reproducible: the same in two builds"] if built.plan.verify_reproducible else []
    return [*lines, f"test: {built.test.summary if built.test else 'not run (--no-test)'}"]


def _wheel_lines(wheel: "BuiltWheel") -> list[str]:
    return [*_check_lines(wheel), f"sha256: {wheel.sha256}", *wheel.timing.describe()]


@with_settings(without=["as_library"])
def build_command(
    request: BuildRequest,
    output: OutputOption = DEFAULT_OUTPUT,
    run_next: Annotated[
        bool, option("--run-next --maven", "Also run the step that follows, such as mvn.")
    ] = False,
    dry_run: DryRunOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Build, audit and test a native library with no wheel."""
    from buildkit.builder.outputs.library import LibraryOutput

    request, library = request.with_changes(as_library=True), LibraryOutput(run_next)
    run_builds(request, library, output, output_format, dry_run, "libraries", _library_lines)


def _library_lines(library: "BuiltLibrary") -> list[str]:
    lines = [*_check_lines(library.build), *library.build.timing.describe()]
    if library.products:
        lines += [f"made and audited: {each.path}" for each in library.products.artifacts]
    elif library.next_command and not library.jar:
        lines.append(f"next: {library.next_command}")
    return lines + (_jar_lines(library.jar) if library.jar else [])


def _jar_lines(jar: "BuiltJar") -> list[str]:
    return [
        f"jar: {jar.path}",
        *(f"  {each.severity}: {each.file}: {each.message}" for each in jar.audit.findings),
        f"  test: {jar.test.summary if jar.test else 'not run (--no-test)'}",
        "For Maven, run:",
        f"  {jar.install_command}",
        f"and put these in place of every dependency on {jar.artifact.artifact} or its -platform:",
        *(f"  {each}" for each in jar.maven_dependencies),
        "Or, for Gradle:",
        *(f"  {each}" for each in jar.gradle_dependencies),
    ]


@with_settings(without=["locked"])
def lock_command(
    request: BuildRequest,
    upgrade: UpgradeOption = False,
    upgrade_packages: UpgradePackageOption = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Pin all that a build needs, for --locked.

    Give it the same source and options as the build. It keeps every pin that still fits.
    """
    from buildkit.builder.api import lock_inputs
    from buildkit.records.lockfile import changes_between, read_lock

    path = request.settings[0].lock or DEFAULT_LOCK
    before = read_lock(path) if path.exists() else {}
    request = request.without_compiling().with_changes(lock=None)
    with request.planned(fetch=False) as (context, plans):
        inputs = lock_inputs(
            plans, path, upgrade=upgrade, upgrade_packages=upgrade_packages or (), context=context
        )
    after = read_lock(path)
    changes = sorted({it for key in before for it in changes_between(before[key], after[key])})
    text = "\n".join([*map(str, changes), f"{path} pins {_count(inputs)}"])
    print_result(output_format, text, path=path, inputs=inputs, changes=changes)


@with_settings()
def fetch_command(request: BuildRequest, output_format: FormatOption = Format.TEXT) -> None:
    """Download all that a build needs, for --offline.

    Give it the same source and options as the build.
    """
    from buildkit.builder.api import fetch_inputs

    with request.without_compiling().planned() as (context, plans):
        inputs = sorted({each for plan in plans for each in fetch_inputs(plan, context=context)})
    print_result(output_format, f"The cache has {_count(inputs)}", inputs=list(map(vars, inputs)))


def _count(inputs: Sequence["Input"]) -> str:
    kinds = Counter(each.kind for each in inputs)
    return f"{len(inputs)} inputs: {', '.join(f'{kind} {n}' for kind, n in kinds.items())}"


@with_settings(without=["jar"])
def worker_command(
    request: BuildRequest,
    listen: Annotated[str, option("--listen IP", "This machine's address.")],
    allow: Annotated[str, option("--allow NETWORK", "The clients, as in 10.0.0.0/24.")],
    port: Annotated[
        int, option("--port N", "The port to listen on.", min=1, max=65535)
    ] = DISTCC_PORT,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Set this machine up to compile for others.

    Give it the same source and options as the build. It fetches the compilers, and prints the
    command that starts distccd.
    """
    from buildkit.builder.cache.distcc import set_up_worker

    request = request.without_compiling().with_changes(test=False, conan_remote=None)
    with request.planned(fetch=False) as (context, plans):
        setup = set_up_worker(plans, listen, allow, port, context=context)
        if os.geteuid() == 0:
            context.note(f"distccd gives up root, and must still be able to read {context.home}.")
    advice = f"# Install distcc and run this. Then build with: --distcc {setup.address}"
    print_result(output_format, f"{advice}\n{shlex.join(setup.command)}", **vars(setup))
