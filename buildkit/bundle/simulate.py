"""Run a bundle's files in a simulation of the enclave, and measure what they take.

A supervisor starts the script, and beside it any test command. instance.py uses the same supervisor
for the real enclave.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from buildkit.bundle import supervisor
from buildkit.bundle.application import Application
from buildkit.bundle.libos import OPEN_FILES, STACK_MB, LibOs, Program
from buildkit.bundle.measure import Monitor, Peak
from buildkit.bundle.production import Production
from buildkit.bundle.stage import APP, ZONES, Staged, add_libc, copy_for_test
from buildkit.bundle.supervisor import BYSTANDER, CHECK_FAILED, NO_SERVICE
from buildkit.core.context import Context
from buildkit.core.files import inside, link_tree
from buildkit.core.process import Completed
from buildkit.core.redaction import mask, may_be_secret
from buildkit.sandbox import qemu
from buildkit.sandbox.commands import COMMAND_TIMEOUT, PROJECT, resolve_command
from buildkit.sandbox.limits import imitate_in_python
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.sandbox.test import SmokeResult, Test, raise_if_failed
from buildkit.target.profile import Profile

# No script would look there, so none passes by files that the image lacks.
_USERS_FILES = "/.outside"
_LIMITS = {"RLIMIT_STACK": STACK_MB << 20, "RLIMIT_NOFILE": OPEN_FILES}
TIMEOUT_ADVICE = "Raise --timeout. A service needs a --test-command, and ends with it."
_IDLE_ADVICE = (
    "For a service, give a --test-command that sends it some requests. If it does end by itself, "
    "give --timeout."
)


@dataclass(frozen=True)
class RunOptions:
    """How a bundle's script is run and tested, in the simulation and in a real enclave."""

    profile: Profile
    libos: LibOs
    arguments: tuple[str, ...]
    environment: Mapping[str, str]
    host_variables: tuple[str, ...]
    """The names of the variables that the host passes to the enclave when it starts."""
    test_command: tuple[str, ...]
    """Its words. Empty unless the script is a service."""
    project: Path
    """The folder that the test command starts in."""
    timeout: float | None
    production: Production

    @property
    def libc_version(self) -> str:
        """The version of the libc in the image."""
        return self.production.libc[1] if self.production.libc else self.profile.libc.version

    @property
    def host_values(self) -> dict[str, str]:
        """This machine's values of `host_variables`, for the test."""
        return {name: os.environ[name] for name in self.host_variables if name in os.environ}

    @property
    def possible_secrets(self) -> dict[str, str]:
        return possible_secrets({**self.environment, **self.host_values})

    def mask(self, output: str) -> str:
        """Hide each possible secret in a program's output."""
        return mask(output, self.possible_secrets.values())


def possible_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables whose values are not plainly harmless. TZ is checked to name a zone."""
    return {name: it for name, it in variables.items() if may_be_secret(it) and name != "TZ"}


def simulate(
    context: Context,
    options: RunOptions,
    application: Application,
    variables: Mapping[str, str],
) -> tuple[SmokeResult, Peak]:
    """Run the script and measure its peak, then run it on the target's CPU. Raise if it fails."""
    sandbox, staged = application.sandbox, application.staged
    timeout = options.timeout or COMMAND_TIMEOUT
    stops_idle = not (options.test_command or options.timeout)
    monitor = Monitor(options.libos.accounting, sandbox.temporary, stops_idle=stops_idle)
    test = _Simulation(options, application, variables, monitor)
    with context.scratch() as scratch:
        if sandbox.weak_loader:  # where the supervisor cannot start a script under qemu
            result = test.run(context, sandbox, timeout, emulate=False)
        else:
            bare = _with_only_tree(sandbox, staged, scratch / "root", options.production)
            result = test.run(context, bare, timeout)
    fixes = [_IDLE_ADVICE] if monitor.idle_port else []
    raise_if_run_failed(result, test.exit_code, *fixes, "No bundle was written.")
    return result, monitor.peak()


def supervisor_command(
    python: str, script: Program, check: Program | None, limits: Mapping[str, int]
) -> list[str]:
    """Return the command line that runs the supervisor on `python`."""
    request = {"script": asdict(script), "check": check and asdict(check), "limits": limits}
    source = Path(supervisor.__file__).read_text("utf-8")
    return [python, "-I", "-S", "-X", "utf8", "-c", source, json.dumps(request, default=str)]


def prepare_test_command(
    sandbox: Sandbox, words: Sequence[str], project: Path, root: Path
) -> tuple[Sandbox, Program]:
    """Return the test command, and a sandbox that shows it the project and the files it names."""
    seen_as = str(project) if sandbox.weak_loader else f"{_USERS_FILES}{project}"
    fix = "The test command runs on the target. Write it like: python check.py"
    start = resolve_command(sandbox, words[0].replace(PROJECT, str(project)), project, fix)
    argv = [*start, *(word.replace(PROJECT, seen_as) for word in words[1:])]
    absolute = {word for word in argv if word.startswith("/")}
    in_image = {word for word in absolute if os.access(inside(root, word), os.F_OK)}
    if sandbox.weak_loader:
        argv = [str(inside(root, word)) if word in in_image else word for word in argv]
        return sandbox, Program(argv, seen_as)
    paths = {word for word in absolute - in_image if not word.startswith(_USERS_FILES)}
    in_project = {word for word in paths if Path(word).is_relative_to(project)}
    files = set(filter(os.path.isfile, paths - in_project))
    for path in sorted({str(project), *files}):
        sandbox = sandbox.with_mount(path, _USERS_FILES + path)
    argv = [_USERS_FILES + word if word in in_project | files else word for word in argv]
    return sandbox, Program(argv, seen_as)


def raise_if_run_failed(result: SmokeResult, exit_code: int, *fixes: str) -> None:
    """Raise if a run has failed. The supervisor's `exit_code` tells which program is at fault."""
    name = "The test command" if exit_code == CHECK_FAILED else "The script"
    if exit_code == NO_SERVICE:
        name = "Reaching the service"
        fixes = (
            "Have --test-command wait for the service and send it a realistic load. For a script "
            "that ends by itself, leave that option out.",
            *fixes,
        )
    raise_if_failed({name: result}, *fixes)


@dataclass
class _Simulation(Test):
    """Runs a staged tree's script beside its test command, and measures the first run."""

    options: RunOptions
    application: Application
    variables: Mapping[str, str]
    monitor: Monitor
    exit_code: int = 0
    """The supervisor's, in the latest run."""

    timeout_advice = TIMEOUT_ADVICE

    def attempt(self, context: Context, sandbox: Sandbox, timeout: float) -> SmokeResult:
        if sandbox.emulator:  # the image has no bytecode, and compiling under qemu is slow
            _link_bytecode(self.application.sandbox.prefix, sandbox.prefix)
        with self.monitor.sampling() as follow:
            finished = self._run(context, sandbox, timeout, None if sandbox.emulator else follow)
        self.exit_code = finished.returncode
        if port := self.monitor.idle_port:
            stopped = f"It only waits for requests on port {port}, so it was stopped."
            finished = Completed(1, f"{finished.output}{stopped}\n")
        judge = self.judge_imports if self.application.is_import_test else self.judge
        result = judge(finished, sandbox, timeout)
        return replace(result, output=self.options.mask(result.output))

    def _run(
        self,
        context: Context,
        sandbox: Sandbox,
        timeout: float,
        on_start: Callable[[int], None] | None,
    ) -> Completed:
        """Run the script once, with exactly the enclave's variables."""
        options, root, variables = self.options, self.application.staged.root, dict(self.variables)
        script, folder, secrets = (
            str(self.application.script),
            options.libos.workdir,
            options.host_values,
        )
        names = [*variables, *secrets]
        with context.scratch() as scratch, context.scratch() as mounted:
            workdir = sandbox.temporary if folder == "/tmp" else scratch
            if sandbox.weak_loader:  # nothing can be mounted, so the sandbox's own paths stand in
                root = copy_for_test(root, mounted)
                script, folder = str(inside(root, script)), str(workdir)
                variables = {key: value for key, value in variables.items() if "/" not in value}
                variables |= {"TZDIR": str(inside(root, ZONES)), **options.environment}
            else:
                sandbox = _with_mounts(sandbox, options.production, mounted)
            client = None
            if words := options.test_command:
                sandbox, client = prepare_test_command(sandbox, words, options.project, root)
            command = [sandbox.python_inside, script, *options.arguments]
            if sandbox.emulator:  # qemu does not follow the supervisor into a child
                model = {qemu.MODEL_VARIABLE: sandbox.emulator.model}
                command, for_qemu = qemu.emulated(qemu.PROGRAM, command, variables | model)
                names = [*for_qemu, *secrets]
            service = Program(command, folder, names)
            return sandbox.run(
                supervisor_command(sandbox.python_inside, service, client, _LIMITS),
                workdir,
                folder,
                variables={**variables, BYSTANDER: "1"},
                secrets=secrets,
                timeout=timeout,
                on_line=(lambda it: context.output(options.mask(it))) if context.verbose else None,
                on_start=on_start,
            )


def _with_only_tree(sandbox: Sandbox, staged: Staged, root: Path, asked: Production) -> Sandbox:
    """Return a sandbox that holds only the staged tree and libc, which it lays out in `root`."""
    system, prefix = sandbox.system, inside(root, PREFIX)
    link_tree(staged.root, root)
    add_libc(staged, system, root)
    imitate_in_python(sandbox.profile.limits, site_packages(prefix, sandbox.python))
    for place in (*asked.encrypted, *asked.overlay.mounts):
        if not (point := inside(root, place)).exists():
            point.parent.mkdir(parents=True, exist_ok=True)
            source = Path(asked.overlay.mounts.get(place, ""))
            (point.touch if source.is_absolute() and source.is_file() else point.mkdir)()
    for place in (APP, ZONES, "/etc"):  # first, so that other mounts can lie inside them
        sandbox = sandbox.with_mount(inside(root, place), place)
    bare = replace(system, root=root, paths=(system.libdir, system.interpreter))
    # The supervisor is process 1, so that the script has the number that /proc is laid out for.
    bubblewrap = sandbox.bubblewrap.with_options("--as-pid-1")
    return replace(sandbox, system=bare, prefix=prefix, bubblewrap=bubblewrap)


def _link_bytecode(installed: Path, prefix: Path) -> None:
    """Give each folder of `prefix` the bytecode that it has in the prefix `installed`."""
    for folder in installed.rglob("__pycache__"):
        if (place := prefix / folder.relative_to(installed)).parent.is_dir():
            link_tree(folder, place)


def _with_mounts(sandbox: Sandbox, asked: Production, scratch: Path) -> Sandbox:
    """Return a sandbox with the encrypted mounts in clear, and with the overlay's mounts.

    This machine's own files are read-only there. Every other mount is a new folder in `scratch`.
    """
    asked.copy_withheld(scratch)
    for place in sorted({*asked.encrypted, *asked.overlay.mounts}):
        source = Path(asked.overlay.mounts.get(place, ""))
        if source.is_absolute() and source.exists() and (source.is_file() or any(source.iterdir())):
            sandbox = sandbox.with_mount(source, place)
        else:
            (folder := inside(scratch, place)).mkdir(parents=True, exist_ok=True)
            bubblewrap = sandbox.bubblewrap.with_options("--bind", str(folder), place)
            sandbox = replace(sandbox, bubblewrap=bubblewrap)
    return sandbox
