"""Installing a set on the target, importing each package, and running the tests there."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from pathlib import Path
from textwrap import indent

from packaging.utils import canonicalize_name

from buildkit.binary.demangling import demangle
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError
from buildkit.explain.failures import known_cures
from buildkit.recipe.catalog import recipe_for_distribution
from buildkit.sandbox import SmokeResult
from buildkit.sandbox.environment import Sandbox, open_sandbox
from buildkit.sandbox.interpreter import site_packages
from buildkit.sandbox.smoke import run_imports, run_script
from buildkit.sandbox.test_command import PROJECT, Command, run_test_command
from buildkit.sandbox.wheels import read_wheel
from buildkit.wheelhouse.order import Order
from buildkit.wheelhouse.record import Package
from buildkit.wheelhouse.text import counted

# What wheels install beside their package, by mistake or for their own use.
_STRAY = re.compile(r"_.*|tests?|testing|docs?|examples?|benchmarks?|scripts|tools|setup")
_LEFT_OUT = re.compile(r"(?m)^\S+ was left out, since .*")
_TOP_EXTENSION = re.compile(r"\w+\.(cpython-[\w-]+|abi3)\.so")


@dataclass(frozen=True)
class OwnTest:
    command: Command
    requirements: Sequence[str] = ()
    """What only the command needs."""

    @classmethod
    def parse(cls, text: str, requirements: Sequence[str]) -> "OwnTest":
        """A command that names a file of the working folder starts in a copy of that folder."""
        (step,) = (command := Command.parse(text)).steps
        here = {each.name for each in Path.cwd().iterdir()} | {"."}
        words = step.words if "/" in step.words[0] else step.words[1:]
        if any(re.split("/|::", word)[0] in here for word in words):
            command = replace(command, steps=(replace(step, folder=PROJECT),))
        return cls(command, requirements)


def prove(
    context: Context,
    order: Order,
    packages: Sequence[Package],
    wheels: Mapping[str, Path],
    own: OwnTest | None,
) -> str:
    """Returns the summary of a pass. Raises one error with every failure."""
    profile, python = order.profile, order.target.python
    context.step(f"Installing {counted(len(wheels), 'wheel')} on the target")
    installed = list(map(read_wheel, wheels.values()))
    with open_sandbox(context, profile, python, installed, []) as sandbox:
        tested = [each for each in packages if not order.vouches_for(each)]
        results = dict(_imports(context, sandbox, tested))
        scripts = _smoke_tests(tested) if all(it.passed for it in results.values()) else {}
        for name, script in scripts.items():
            context.step(f"Running {name}'s smoke test")
            results[f"The smoke test of {name}"] = run_script(context, sandbox, script)
        where = sandbox.describe()
    if own and all(each.passed for each in results.values()):
        results["The test command"] = run_test_command(
            own.command,
            profile,
            requirements=[*wheels.values(), *own.requirements],
            project=Path.cwd(),
            python=python,
            context=context,
        )
    _raise_failures(context, results)
    parts = ["imports", *(f"{name}'s smoke test" for name in scripts)]
    summary = f"Passed {where}: {', '.join(parts + ([str(own.command)] if own else []))}."
    gaps = [line for each in results.values() for line in _LEFT_OUT.findall(each.output)]
    if untested := ", ".join(each.name for each in packages if each not in tested):
        gaps.append(f"--take left out {untested}.")
    return " ".join([summary, *gaps])


def _imports(
    context: Context, sandbox: Sandbox, packages: Sequence[Package]
) -> Iterator[tuple[str, SmokeResult]]:
    """In one process, since they must work together. One by one only to find the culprits."""
    site = site_packages(Path(), sandbox.python)
    listed = {
        canonicalize_name(each.name): [Path(file) for file in each.files or ()]
        for each in distributions(path=[str(sandbox.prefix / site)])
    }
    files = {
        package.name: [
            site / each for each in (*chosen, *(it for it in own if it.name == "METADATA"))
        ]
        for package in packages
        if (chosen := _to_import(package, own := listed.get(canonicalize_name(package.name), [])))
    }
    if not files:
        return
    context.step("Importing them")
    together = run_imports(context, sandbox, [file for each in files.values() for file in each])
    alone = {} if together.passed else {n: run_imports(context, sandbox, files[n]) for n in files}
    culprits = [(f"Importing {name}", each) for name, each in alone.items() if not each.passed]
    yield from culprits or [("Importing them all in one process", together)]


def _to_import(package: Package, files: Sequence[Path]) -> list[Path]:
    """All that was built or repaired here. Of a published wheel, what its users import.

    That one's further binaries are often for optional features, and the audit has judged them.
    """

    def top(file: Path) -> str:
        return file.parts[0].partition(".")[0]

    code = [each for each in files if each.suffix == ".py" or ".so" in each.suffixes]
    code = [each for each in code if each.parts[0] != ".."]
    if package.action != "take":
        return code
    code = [each for each in code if top(each).isidentifier()]
    modules = [it for it in code if it.suffix == ".py" or _TOP_EXTENSION.fullmatch(str(it))]
    own = [each for each in modules if canonicalize_name(top(each)) == package.name]
    return own or [each for each in modules if not _STRAY.fullmatch(top(each))]


def _smoke_tests(packages: Sequence[Package]) -> dict[str, Path]:
    """Those that need nothing beyond the package."""
    recipes = {each.name: recipe_for_distribution(each.name) for each in packages}
    return {
        name: recipe.smoke_test
        for name, recipe in recipes.items()
        if recipe and recipe.smoke_test and not recipe.test_requirements
    }


def _raise_failures(context: Context, results: Mapping[str, SmokeResult]) -> None:
    for each in results.values():
        context.output(each.output)
    if not (failed := {what: each for what, each in results.items() if not each.passed}):
        return
    log = context.new_log("wheelhouse")
    log.write_text("".join(f"{what}:\n{it.output}\n" for what, it in results.items()), "utf-8")
    causes: dict[str, list[str]] = {}  # packages that import a broken one fail just as it does
    for what, each in failed.items():
        causes.setdefault(each.output.strip().rpartition("\n")[2], []).append(what)
    lines = []
    for names in causes.values():
        what = min(names, key=lambda each: len(failed[each].output))
        ending = demangle("\n".join(failed[what].output.strip().splitlines()[-15:]))
        lines += [f"{what} failed:", indent(ending, "    "), failed[what].summary]
        lines += [f"{each} failed in the same way." for each in names if each != what]
    cures = dict.fromkeys(cure for each in failed.values() for cure in known_cures(each.output))
    raise CheckFailedError(
        "\n".join(lines),
        "\n".join(
            [
                *cures,
                "If a published wheel is at fault, --build NAME builds it, and --take NAME leaves "
                f"it untested. The full log is {log}",
            ]
        ),
    )
