"""Installing a wheel in the target's sandbox and testing it there."""

import shutil
import signal
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from buildkit.binary.elf import facts_of
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.sandbox.dependencies import split_requests
from buildkit.sandbox.environment import Isolation, Sandbox, open_sandbox
from buildkit.sandbox.interpreter import site_packages
from buildkit.sandbox.libraries import is_library
from buildkit.sandbox.wheels import platform_refusal, python_for
from buildkit.targets.loading import load_profile
from buildkit.targets.profile import Profile, ProfileRef

DEFAULT_TIMEOUT = 600.0
# No imports from beside the script, no lost output, and a traceback even after an abort.
_PYTHON_OPTIONS = ("-I", "-u", "-X", "utf8", "-X", "faulthandler")

_IMPORT_SCRIPT = """\
import ctypes, importlib, sys, traceback

modules, libraries = {modules!a}, {libraries!a}
if not modules and not libraries:
    sys.exit("The wheel has nothing to import or load. Give a test of your own with --script.")
failed = False
for verb, load, names in (
    ("import", importlib.import_module, modules), ("load", ctypes.CDLL, libraries)
):
    for name in names:
        print(verb, name)
        try:
            load(name)
        except (Exception, SystemExit):
            traceback.print_exc()
            failed = True
sys.exit(failed or None)
"""


@dataclass(frozen=True)
class SmokeResult:
    passed: bool
    output: str
    """All that the test printed, or why it could not start."""
    isolation: Isolation | Literal["none"]
    """`none` if the wheel was refused before anything ran."""
    glibc: str
    """Empty on musl."""
    python: str
    summary: str
    """One sentence on the outcome, and on what the test really ran."""
    libc: str = ""
    """Its kind and version."""

    def to_json(self) -> dict[str, object]:
        return asdict(self)


def run_smoke_test(
    wheel: Path,
    profile: ProfileRef,
    *,
    script: Path | None = None,
    python: str | None = None,
    requirements: Sequence[str] = (),
    context: Context | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> SmokeResult:
    """Install `wheel` for the target and run `script`, or else import and load what it holds.

    `requirements` are further requirements or wheel files. A test that fails is a result; bad
    input and a failed download raise.
    """
    context = context or Context()
    target = load_profile(profile)
    wheels, wanted = split_requests([Path(wheel), *requirements])
    if script and not script.is_file():
        raise InputError(f"There is no script {script}.", "Check the path.")
    version = python_for(wheels, target, python)
    for each in wheels:
        if refusal := platform_refusal(each, target):
            output = f"{refusal}\nBuild one for this profile with 'buildkit wheel'.\n"
            summary = "Failed before anything ran: the target's pip would refuse the wheel's tag."
            libc = _libc_fields(target, target.libc.version)
            return SmokeResult(False, output, "none", python=version, summary=summary, **libc)

    with (
        open_sandbox(context, target, version, wheels, wanted) as sandbox,
        context.scratch() as cwd,
    ):
        context.step(f"Testing {wheels[0].path.name}")
        test = cwd / (script.name if script else "imports.py")
        if script:
            shutil.copyfile(script, test)
        else:
            test.write_text(import_script(sandbox))
        argv = [sandbox.python_inside, *_PYTHON_OPTIONS, f"./{test.name}"]
        with sandbox.invocation(argv, cwd, "/test") as (command, env, fds):
            finished = process.run(command, env=env, cwd=cwd, pass_fds=fds, timeout=timeout)
    return result_of(finished, sandbox, timeout)


def result_of(finished: process.Completed, sandbox: Sandbox, timeout: float) -> SmokeResult:
    output = finished.output
    if finished.timed_out:
        output += (
            f"\nThe test did not end within {timeout:g} seconds, and was stopped. "
            "Look for a deadlock after its last line of output; 'buildkit run' has no limit.\n"
        )
    return SmokeResult(
        passed=finished.ok and not finished.timed_out,
        output=output,
        isolation=sandbox.isolation,
        python=sandbox.python,
        summary=f"{_outcome(finished)} {sandbox.describe()}.",
        **_libc_fields(sandbox.profile, sandbox.system.version),
    )


def _libc_fields(target: Profile, version: str) -> dict[str, str]:
    kind = target.libc.kind
    return {"glibc": version if kind == "glibc" else "", "libc": f"{kind} {version}"}


def _outcome(finished: process.Completed) -> str:
    if finished.timed_out:
        return "Timed out"
    if finished.ok:
        return "Passed"
    # bubblewrap reports a signal as a shell does.
    number = -finished.returncode if finished.returncode < 0 else finished.returncode - 128
    return f"Crashed ({signal.Signals(number).name})" if 0 < number < 32 else "Failed"


def import_script(sandbox: Sandbox) -> str:
    """The test for a wheel that has none: import its modules and load its libraries."""
    site = site_packages(Path(), sandbox.python)
    importable = [file for file in sandbox.wheel_files if file.is_relative_to(site)]
    binaries = {
        file: facts_of(sandbox.prefix / file)
        for file in sandbox.wheel_files
        if is_library(sandbox.prefix / file)
    }
    extensions = {
        file: name
        for file, facts in binaries.items()
        if file.is_relative_to(site)
        and (name := _module_name(file.relative_to(site)))
        and f"PyInit_{name.rpartition('.')[2]}" in facts.exports
    }
    # A library that another one needs may be loadable only through that one's rpath.
    needed = {soname for facts in binaries.values() for soname in facts.needed}
    libraries = [file for file in binaries if file not in extensions and file.name not in needed]
    packages = _outermost_modules(file.relative_to(site) for file in importable)
    return _IMPORT_SCRIPT.format(
        modules=list(dict.fromkeys([*packages, *extensions.values()])),
        libraries=[str(sandbox.prefix_inside / file) for file in libraries],
    )


def _module_name(file: Path) -> str | None:
    parts = [*file.parent.parts, file.name.partition(".")[0]]
    if parts[-1] == "__init__":
        parts.pop()
    return ".".join(parts) if all(part.isidentifier() for part in parts) else None


def _outermost_modules(files: Iterable[Path]) -> list[str]:
    """Top-level modules and packages; for a namespace package, the ones in it."""
    sources = [file for file in files if file.suffix == ".py" and file.stem != "__main__"]
    names = {name for file in sources if (name := _module_name(file))}
    return sorted(
        name
        for name in names
        if not any(name.rsplit(".", depth + 1)[0] in names for depth in range(name.count(".")))
    )
