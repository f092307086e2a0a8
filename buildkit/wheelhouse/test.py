"""Test a wheelhouse on the target: pip's install, each package's import, and other tests."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from textwrap import indent

from packaging.utils import canonicalize_name

from buildkit.binary.wheel import Wheel, read_wheel
from buildkit.core.context import Context, Listener
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import link_file, link_tree
from buildkit.sandbox.commands import PROJECT, Command, run_test_command
from buildkit.sandbox.imports import STRAY, describe_results
from buildkit.sandbox.install import as_whole_set
from buildkit.sandbox.installed import Distribution, installed_files
from buildkit.sandbox.sandbox import Sandbox, open_sandbox
from buildkit.sandbox.system import site_packages
from buildkit.sandbox.test import (
    ImportTest,
    ScriptTest,
    SmokeResult,
    in_background,
    raise_if_failed,
    verdict,
)
from buildkit.target.platforms import platform_tags
from buildkit.toolchain.python import get_python
from buildkit.wheelhouse.output import (
    REQUIREMENTS_FILE,
    counted,
    pinned_requirements,
    pip_arguments,
)
from buildkit.wheelhouse.record import Package, Wheelhouse
from buildkit.wheelhouse.request import WheelhouseRequest
from buildkit.wheelhouse.settings import WheelhouseSettings

_PIP_SECONDS = 600.0
_TOP_EXTENSION = re.compile(r"\w+\.(cpython-[\w-]+|abi3)\.so")

_Run = Callable[[Sequence[str]], SmokeResult]
"""Imports and checks the packages of these names in one process."""


class PackagesFailedError(CheckFailedError):
    """A set has failed its tests."""

    reasons: Mapping[str, str] = {}
    """Each package whose own import, check or smoke test failed, with its output's last line."""


@dataclass(frozen=True)
class _Outcome:
    """The result of one of a set's tests."""

    title: str
    result: SmokeResult
    package: str = ""
    """The one package that is at fault if it has failed."""


def parse_test_command(settings: WheelhouseSettings) -> Command | None:
    """Return the user's --test-command, which starts in a copy of the working folder."""
    if settings.test_command is None:
        if settings.test_requirements:
            raise InputError(
                "--with installs packages for --test-command, which was not given.",
                "Add --test-command. To have a package in the set, name it as a requirement.",
            )
        return None
    if not settings.test:
        raise InputError(
            "--test-command and --no-test contradict each other.", "Leave one of them out."
        )
    steps = Command.parse(settings.test_command).steps
    return Command(tuple(replace(each, folder=PROJECT) for each in steps))


def run_wheelhouse_tests(
    context: Context,
    request: WheelhouseRequest,
    house: Wheelhouse,
    wheels: Mapping[str, Path],
    own: Command | None,
) -> Wheelhouse:
    """Test a set on the target, and return it with the outcome. One error has every failure."""
    profile, python, packages = request.profile, request.target.python, house.packages
    context.step(f"Installing {counted(len(wheels), 'wheel')} on the target")
    # Of two wheels with one file, the sandbox keeps the first one's, and pip the first name's.
    installed = as_whole_set(wheels[name] for name in sorted(wheels))
    tested = [each for each in packages if not request.accepts_unchecked(each)]
    scripts = _smoke_tests(request, tested)
    with open_sandbox(context, profile, python, installed) as sandbox:

        def run_smoke_tests() -> dict[str, SmokeResult]:
            quiet = replace(context, listener=_only_warnings(context))
            return {name: ScriptTest(it).run(quiet, sandbox) for name, it in scripts.items()}

        # Without namespaces, tests that run side by side would compete for ports and files.
        start = nullcontext if sandbox.weak_loader else in_background
        ask_pip = cache(partial(_check_with_pip, context, request, sandbox, packages, wheels))
        if sandbox.weak_loader:  # before any package's code can change the files
            ask_pip()
        with start(run_smoke_tests) as smoke_results, start(ask_pip) as pips_verdict:
            outcomes = list(_test_imports(context, sandbox, tested))  # the longest, so at once
            pips_verdict()
            if scripts and all(each.result.passed for each in outcomes):
                context.step(f"Running the smoke tests of {', '.join(scripts)}")
                outcomes += [
                    _Outcome(f"The smoke test of {name}", result, name)
                    for name, result in smoke_results().items()
                ]
        where, has_sandbox = sandbox.describe(), not sandbox.weak_loader
    results = {each.title: each.result for each in outcomes}
    if own and all(each.passed for each in results.values()):
        results["The test command"] = run_test_command(
            own,
            profile,
            requirements=[*installed, *request.settings.test_requirements],
            project=Path.cwd(),
            python=python,
            context=context,
        )
    log = context.new_log("wheelhouse")
    for name, result in results.items():
        replace(result, output=f"{name}:\n{result.output}").log_to(context, log)
    without = " --no-backport chooses older wheels or builds." if house.actions["backport"] else ""
    try:
        raise_if_failed(
            results,
            "If a published wheel is at fault, --build NAME builds it, and --take NAME leaves it "
            f"untested.{without} The full log is {log}",
        )
    except CheckFailedError as error:
        failure = PackagesFailedError(error.cause, error.cure)
        failure.reasons = {
            each.package: each.result.output.strip().rpartition("\n")[2]
            for each in outcomes
            if each.package and not each.result.passed
        }
        raise failure from None
    has_cpu = all(it.cpu_proved for it in results.values()) if results else sandbox.has_target_cpu
    parts = ["pip's install", "imports", *(f"{name}'s smoke test" for name in scripts)]
    parts += [str(own)] if own else []
    checked = [it for each in results.values() for it in each.packages]
    checked = [replace(it, status="computed") if it.name in scripts else it for it in checked]
    sentences = [
        f"{verdict(where, sandbox_proved=has_sandbox, cpu_proved=has_cpu)}: {', '.join(parts)}.",
        describe_results(checked),
    ]
    if untested := ", ".join(each.name for each in packages if each not in tested):
        sentences.append(f"--take left out {untested}.")
    return replace(
        house, test=" ".join(filter(None, sentences)), fully_tested=has_sandbox and has_cpu
    )


def _check_with_pip(
    context: Context,
    request: WheelhouseRequest,
    sandbox: Sandbox,
    packages: Sequence[Package],
    wheels: Mapping[str, Path],
) -> None:
    """Fail unless pip accepts the set, with the command that users are given.

    It is a dry run, since the sandbox has the files already. pip is told the target's tags and
    Python, as the sandbox's libc may be an older one.
    """
    profile = sandbox.profile
    variables = {
        "PIP_DRY_RUN": "1",
        "PIP_TARGET": "unused",
        "PIP_PLATFORM": " ".join(
            platform_tags(profile.libc.version, profile.arch, profile.libc.kind)
        ),
        "PIP_PYTHON_VERSION": request.target.markers["python_full_version"],
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_QUIET": "1",
    }
    argv = [sandbox.python_inside, "-B", "-S", "-m", "pip", *pip_arguments(Path("wheels"))]
    python = get_python(context, sandbox.python)
    bundled = next(python.prefix.glob(f"lib/python{python.version}/ensurepip/_bundled/pip-*.whl"))
    pip = Distribution.of(context, read_wheel(bundled), python.version)
    with context.scratch() as cwd, installed_files(context, pip, python) as prefix:
        link_tree(site_packages(prefix, python.version) / "pip", cwd / "pip")
        (folder := cwd / "wheels").mkdir()
        (folder / REQUIREMENTS_FILE).write_text(pinned_requirements(packages), "utf-8")
        for each in packages:
            link_file(wheels[each.name], folder / each.wheel)
        # A set is installed outside an enclave, so the profile's limits do not bind pip.
        unlimited = sandbox.without_limits()
        finished = unlimited.run(argv, cwd, variables=variables, timeout=_PIP_SECONDS)
    if not finished.ok:
        reason = indent(finished.tail().strip(), "    ")
        raise CheckFailedError(
            f"pip on the target would not install this set:\n{reason}",
            "Choose another release of the package that pip names, or build it with --build NAME.",
        )


def _only_warnings(context: Context) -> Listener:
    """Return a listener for work in the background, whose steps would displace the current one."""
    return lambda event: context.emit(event) if event.kind == "warning" else None


def _test_imports(
    context: Context, sandbox: Sandbox, packages: Sequence[Package]
) -> Iterator[_Outcome]:
    """Import and check all the packages in one process, since they must work together.

    If that fails, the culprits are sought. Those that a crash kept from running are tried next.
    """
    site = site_packages(Path(), sandbox.python)
    wheels = {each.project: each for each in sandbox.wheels}
    files: dict[str, list[Path]] = {}
    for package in packages:
        folder = wheels[canonicalize_name(package.name)].dist_info
        own = [it.relative_to(site) for it in sandbox.files_of(folder) if it.is_relative_to(site)]
        if code := _files_to_import(package, own):
            files[package.name] = [site / each for each in (*code, Path(folder, "METADATA"))]

    def run(names: Iterable[str], *, emulate: bool = True) -> SmokeResult:
        test = ImportTest([file for name in names for file in files[name]])
        return test.run(context, sandbox, emulate=emulate)

    if pending := list(files):
        context.step("Importing and checking them")
    while pending:
        together = run(pending)
        if together.passed or len(pending) == 1:
            only = pending[0] if len(pending) == 1 else ""
            yield _Outcome(f"Importing {', '.join(pending)}", together, only)
            return
        again = partial(run, emulate=together.emulated)  # qemu only if the failure was there
        failed = [each.name for each in together.packages if each.status == "failed"]
        culprits = list(_alone(again, failed, wheels) if failed else _by_halves(again, pending))
        yield from culprits or [_Outcome("Importing them all in one process", together)]
        reached = {each.name for each in together.packages} if failed else set(pending)
        pending = [name for name in pending if name not in reached]


def _alone(run: _Run, names: Sequence[str], wheels: Mapping[str, Wheel]) -> Iterator[_Outcome]:
    """Yield those of the packages that fail alone. One that requires a culprit is not run."""
    needs = {name: _all_required(name, wheels) for name in names}
    culprits: dict[str, SmokeResult] = {}
    for name in sorted(names, key=lambda each: len(needs[each])):  # each after those it needs
        if broken := next((each for each in culprits if each in needs[name]), None):
            yield _Outcome(f"Importing {name}, which needs {broken},", culprits[broken])
        elif not (result := run([name])).passed:
            culprits[name] = result
            yield _Outcome(f"Importing {name}", result, name)


def _all_required(name: str, wheels: Mapping[str, Wheel]) -> set[str]:
    """Return a package's name, and those of the `wheels` that it requires at any depth."""
    found = [name]
    for each in found:  # which grows meanwhile
        found += (wheels[each].requires & wheels.keys()) - set(found)
    return set(found)


def _by_halves(run: _Run, names: Sequence[str]) -> Iterator[_Outcome]:
    """Bisect a failure that names no package, such as a crash at exit, and yield its culprits."""
    for half in (names[: len(names) // 2], names[len(names) // 2 :]):
        if (result := run(half)).passed:
            continue
        if len(half) == 1:
            yield _Outcome(f"Importing {half[0]}", result, half[0])
        else:
            yield from _by_halves(run, half)


def _files_to_import(package: Package, files: Sequence[Path]) -> list[Path]:
    """Return all the code of a wheel that was built or repaired, or a published wheel's modules.

    The other binaries of a published wheel, backported or not, are often for optional features, and
    the audit has judged them.
    """

    def top(file: Path) -> str:
        return file.parts[0].partition(".")[0]

    code = [each for each in files if each.suffix == ".py" or ".so" in each.suffixes]
    if package.action in ("build", "repair"):
        return code
    code = [each for each in code if top(each).isidentifier()]
    modules = [it for it in code if it.suffix == ".py" or _TOP_EXTENSION.fullmatch(str(it))]
    own = [each for each in modules if canonicalize_name(top(each)) == package.name]
    return own or [it for it in modules if top(it)[0] != "_" and not STRAY.fullmatch(top(it))]


def _smoke_tests(request: WheelhouseRequest, packages: Sequence[Package]) -> dict[str, Path]:
    """Return the recipes' smoke tests that need nothing beyond their package, by its name."""
    recipes = {each.name: request.recipe_for(each.name) for each in packages}
    return {
        name: recipe.smoke_test
        for name, recipe in recipes.items()
        if recipe and recipe.smoke_test and not recipe.test_requirements
    }
