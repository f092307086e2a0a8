"""Test a wheelhouse on the target: pip's install, each package's import, and other tests."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from textwrap import indent

from packaging.utils import canonicalize_name

from buildkit.binary.wheel import read_wheel
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import link_file, link_tree
from buildkit.core.versions import late_release
from buildkit.sandbox.commands import PROJECT, Command, run_test_command
from buildkit.sandbox.imports import STRAY, describe_results
from buildkit.sandbox.sandbox import Sandbox, open_sandbox
from buildkit.sandbox.system import site_packages
from buildkit.sandbox.test import ImportTest, ScriptTest, SmokeResult, raise_if_failed, verdict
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
    installed = [read_wheel(wheels[name]) for name in sorted(wheels)]
    with open_sandbox(context, profile, python, installed) as sandbox:
        _check_with_pip(context, sandbox, packages, wheels)
        tested = [each for each in packages if not request.accepts_unchecked(each)]
        results = dict(_test_imports(context, sandbox, tested))
        scripts = _smoke_tests(request, tested) if all(it.passed for it in results.values()) else {}
        for name, script in scripts.items():
            context.step(f"Running {name}'s smoke test")
            results[f"The smoke test of {name}"] = ScriptTest(script).run(context, sandbox)
        where, has_sandbox = sandbox.describe(), not sandbox.weak_loader
    if own and all(each.passed for each in results.values()):
        results["The test command"] = run_test_command(
            own,
            profile,
            requirements=[*(each.path for each in installed), *request.settings.test_requirements],
            project=Path.cwd(),
            python=python,
            context=context,
        )
    log = context.new_log("wheelhouse")
    for name, result in results.items():
        replace(result, output=f"{name}:\n{result.output}").log_to(context, log)
    without = " --no-backport chooses older wheels or builds." if house.actions["backport"] else ""
    raise_if_failed(
        results,
        "If a published wheel is at fault, --build NAME builds it, and --take NAME leaves it "
        f"untested.{without} The full log is {log}",
    )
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
    context: Context, sandbox: Sandbox, packages: Sequence[Package], wheels: Mapping[str, Path]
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
        "PIP_PYTHON_VERSION": late_release(sandbox.python),
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_QUIET": "1",
    }
    argv = [sandbox.python_inside, "-B", "-S", "-m", "pip", *pip_arguments(Path("wheels"))]
    with context.scratch() as cwd:
        link_tree(_get_pip(context, sandbox.python) / "pip", cwd / "pip")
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


def _get_pip(context: Context, version: str) -> Path:
    """Return a folder with the pip that comes with that Python, compiled to start quickly."""
    python = get_python(context, version)
    wheel = next(python.prefix.glob(f"lib/python{version}/ensurepip/_bundled/pip-*.whl"))

    def fill(entry: Path) -> None:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(entry)
        by_content = "--invalidation-mode=checked-hash"  # since a copy of the cache loses dates
        process.run([python.executable, "-I", "-m", "compileall", "-q", by_content, entry])

    return context.cached("sandbox", f"{wheel.stem}-{version}", fill)


def _test_imports(
    context: Context, sandbox: Sandbox, packages: Sequence[Package]
) -> Iterator[tuple[str, SmokeResult]]:
    """Import and check all the packages in one process, since they must work together.

    If that fails, each suspect runs alone. Those that a crash kept from running are tried next.
    """
    site = site_packages(Path(), sandbox.python)
    listed = {
        canonicalize_name(each.name): [Path(file) for file in each.files or ()]
        for each in distributions(path=[str(sandbox.prefix / site)])
    }
    files: dict[str, list[Path]] = {}
    for package in packages:
        own = listed.get(canonicalize_name(package.name), [])
        if code := _files_to_import(package, own):
            metadata = (each for each in own if each.match("*.dist-info/METADATA"))
            files[package.name] = [site / each for each in (*code, *metadata)]
    if files:
        context.step("Importing and checking them")
    while files:
        together = ImportTest([it for each in files.values() for it in each]).run(context, sandbox)
        if together.passed or len(files) == 1:
            yield f"Importing {', '.join(files)}", together
            return
        failed = {each.name for each in together.packages if each.status == "failed"}
        suspects = [name for name in files if name in failed] or list(files)
        alone = {name: ImportTest(files[name]).run(context, sandbox) for name in suspects}
        culprits = [(f"Importing {name}", each) for name, each in alone.items() if not each.passed]
        yield from culprits or [("Importing them all in one process", together)]
        reached = {*suspects, *(each.name for each in together.packages)}
        files = {name: each for name, each in files.items() if name not in reached}


def _files_to_import(package: Package, files: Sequence[Path]) -> list[Path]:
    """Return all the code of a wheel that was built or repaired, or a published wheel's modules.

    The other binaries of a published wheel, backported or not, are often for optional features, and
    the audit has judged them.
    """

    def top(file: Path) -> str:
        return file.parts[0].partition(".")[0]

    code = [each for each in files if each.suffix == ".py" or ".so" in each.suffixes]
    code = [each for each in code if each.parts[0] != ".."]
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
