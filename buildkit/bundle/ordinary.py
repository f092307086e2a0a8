"""The steps of a bundle for an ordinary system: stage it from the cache, and start it elsewhere."""

import filecmp
import json
import os
import shutil
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from buildkit.audit import Report
from buildkit.audit.findings import Finding
from buildkit.audit.report import ArtifactReport
from buildkit.binary.read import read_artifact
from buildkit.binary.wheel import Wheel
from buildkit.bundle import checks, portable, simulate, stage
from buildkit.bundle.application import Application
from buildkit.bundle.libos import Program
from buildkit.bundle.measure import Accounting, Monitor
from buildkit.bundle.record import BundleFolder
from buildkit.bundle.settings import BundleSettings
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import file_digest, inside, scan_tree, source_date_epoch
from buildkit.core.process import Completed
from buildkit.core.redaction import mask
from buildkit.records.formats import buildkit_version
from buildkit.sandbox import qemu
from buildkit.sandbox.commands import COMMAND_TIMEOUT, Command
from buildkit.sandbox.installed import cached_tree, compile_bytecode
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.system import PREFIX, stand_in_folder
from buildkit.sandbox.test import SmokeResult, Test
from buildkit.toolchain.libc import library_folders
from buildkit.toolchain.python import get_python, get_target_python

_LAYOUT_FORMAT = 4
_FACTS = "facts.json"
_MOVED_TO = "/opt/moved bundle"
_MOVED_ROOT = f"{_MOVED_TO}/{stage.ROOT}"
_MOVED_VARIABLES = {
    "PATH": f"{_MOVED_ROOT}{PREFIX}/bin",
    "PYTHONTZPATH": f"{_MOVED_ROOT}{PREFIX}/{portable.ZONES}",
}
_SHELL, _SHELL_FOLDER = Path("/bin/sh"), "/.shell"


def check_request(context: Context, settings: BundleSettings) -> None:
    """Fail on a bad test command, and warn of secrets that would be stored."""
    if settings.test_command is not None:
        Command.parse(settings.test_command)
    if stored := simulate.possible_secrets(settings.environment or {}):
        context.warn(
            f"The values of {', '.join(stored)} are written into the bundle, which is not "
            "encrypted.\nTo keep a secret out of it, set the variable when you start the bundle."
        )


def stage_runtime(
    context: Context,
    sandbox: Sandbox,
    wheels: Sequence[Wheel],
    excludes: Sequence[str],
    root: Path,
    earlier: BundleFolder,
) -> tuple[stage.Staged, Report, list[str]]:
    """Write Python and the packages into `root`. They are prepared and audited once, in the cache.

    `earlier` is the bundle that this one will replace, whose files it takes over if they are the
    same. Returns the tree, its audit, and those of `excludes` that have matched.
    """
    profile, own = sandbox.profile, read_artifact(root)  # so far, it holds only the application
    if profile.libc.kind == "glibc":
        stand_in_folder(context, profile.arch)  # so that it is among the inputs

    def fill(entry: Path) -> None:
        staged = stage.write_runtime(
            context, sandbox, entry / stage.ROOT, own.binaries, in_cache=True
        )
        checks.check_numpy(staged, sandbox.python)
        portable.make_portable(context, sandbox, staged)
        matched = stage.remove_excluded(staged.root, excludes)
        findings = checks.audit(staged.root, profile).artifacts[0].findings
        facts = {"from_libc": staged.from_libc, "findings": [*map(asdict, findings)]}
        (entry / _FACTS).write_text(json.dumps(facts | {"matched": matched}))

    python = get_target_python(context, sandbox.python, profile)
    key = fingerprint(
        *(_LAYOUT_FORMAT, buildkit_version(), source_date_epoch(), profile.model_dump_json()),
        *(python.prefix.name, sandbox.system.root.name),  # which may be built from the same inputs
        *(sorted(context.ledger.used), [each.as_input() for each in wheels], excludes),
        [(each.name, each.elf.needed, each.elf.runpath) for each in own.binaries],
    )
    kind = f"bundle-{fingerprint(profile.name, sandbox.python, [each.project for each in wheels])}"
    is_same = earlier.stored("dependencies_key", str) == key
    with cached_tree(context, kind, [key], fill) as entry:
        _copy_out(entry / stage.ROOT, root, earlier.path / stage.ROOT if is_same else None)
        facts = json.loads((entry / _FACTS).read_bytes())
    findings = tuple(Finding(**each) for each in facts["findings"])
    audit = Report((ArtifactReport(root, (profile.name,), None, (), (), findings, ()),))
    if own.binaries or own.damaged or own.lfs_pointers:  # of which the cached audit knows nothing
        audit = checks.audit(root, profile)
    return stage.Staged(root, tuple(facts["from_libc"]), (), key), audit, facts["matched"]


def _copy_out(cached: Path, root: Path, earlier: Path | None) -> None:
    """Copy a tree out of the cache, with normal modes and times. The user may edit the copy.

    A file that is unchanged in the `earlier` copy of the same tree is linked from there instead.
    """
    moment, folders_and_links = source_date_epoch(), []
    for entry in scan_tree(cached):
        name = entry.path.removeprefix(str(cached))
        copy = f"{root}{name}"
        if entry.is_symlink():
            Path(copy).symlink_to(Path(entry).readlink())
        elif entry.is_dir():
            Path(copy).mkdir()
        else:
            if not (earlier and _link_if_unchanged(f"{earlier}{name}", entry, copy, moment)):
                shutil.copyfile(entry, copy)
                os.chmod(copy, stage.normal_mode(entry.stat().st_mode))  # noqa: PTH101
                os.utime(copy, (moment, moment))
            continue
        folders_and_links.append(Path(copy))
    stage.normalise_modes_and_times(folders_and_links)


def _link_if_unchanged(old: str, cached: os.DirEntry[str], copy: str, moment: int) -> bool:
    """Link an earlier bundle's file if it is as cached. Its record covers all but bytecode."""
    with suppress(OSError):
        found, wanted = os.lstat(old), cached.stat()
        normal = (stat.S_IFREG | stage.normal_mode(wanted.st_mode), wanted.st_size, moment)
        if (found.st_mode, found.st_size, found.st_mtime) == normal and (
            "/__pycache__/" not in cached.path or filecmp.cmp(old, cached, shallow=False)
        ):
            os.link(old, copy)
            return True
    return False


def run_moved(context: Context, application: Application, fallback: bytes) -> SmokeResult:
    """Start the folder, read-only and at another path, on the target's libc. Raise if it fails.

    `fallback` is the script that tests a bundle with no entry point.
    """
    settings, test = application.settings, _MovedFolder(application, fallback)
    context.step("Running it on the target's libc")
    sandbox, timeout = application.sandbox, settings.timeout or COMMAND_TIMEOUT
    result = test.run(context, sandbox, timeout, emulate=not sandbox.weak_loader)
    simulate.raise_if_run_failed(result, test.exit_code, "No bundle was written.")
    if test.port:
        note = f"It only waited on port {test.port}: --test-command would send it requests."
        return replace(result, summary=f"{result.summary} {note}")
    return result


@dataclass
class _MovedFolder(Test):
    """Runs a folder's application beside its test command, or until it only waits for requests."""

    application: Application
    fallback: bytes
    exit_code: int = 0
    """The supervisor's, in the latest run."""
    port: int | None = None
    """Where it listened, if it was stopped for only waiting."""

    timeout_advice = simulate.TIMEOUT_ADVICE

    def attempt(self, context: Context, sandbox: Sandbox, timeout: float) -> SmokeResult:
        application, settings = self.application, self.application.settings
        secrets = simulate.possible_secrets(settings.environment or {}).values()
        accounting = Accounting(one_pool=True, holds_tmp=False)
        monitor = Monitor(accounting, sandbox.temporary, stops_idle=not settings.test_command)
        with context.scratch() as scratch, monitor.sampling() as follow:
            (workdir := scratch / "test").mkdir()
            sandbox, command, variables = self._prepare(context, sandbox, scratch)
            finished = sandbox.run(
                command,
                workdir,
                variables=variables,
                timeout=timeout,
                on_line=lambda line: context.output(mask(line, secrets)),
                on_start=follow,
            )
        self.exit_code, self.port = finished.returncode, self.port or monitor.idle_port
        if monitor.idle_port:
            finished = Completed(0, finished.output)
        judge = self.judge_imports if application.is_import_test else self.judge
        result = judge(finished, sandbox, timeout)
        return replace(result, output=mask(result.output, secrets))

    def _prepare(
        self, context: Context, sandbox: Sandbox, scratch: Path
    ) -> tuple[Sandbox, list[str], Mapping[str, str]]:
        """Return a sandbox that has only the system and the folder, its command and variables."""
        settings, root, client = self.application.settings, self.application.staged.root, None
        variables = dict(settings.environment or {})
        if sandbox.weak_loader:
            root = stage.copy_for_test(root, scratch)
        if settings.test_command:
            words = Command.parse(settings.test_command).steps[0].words
            sandbox, client = simulate.prepare_test_command(sandbox, words, Path.cwd(), root)
        if sandbox.weak_loader:  # nothing can be mounted, so the sandbox's own Python stands in
            top, python, workdir = str(root), sandbox.python_inside, str(scratch / "test")
        else:
            top, python, workdir = _MOVED_ROOT, _MOVED_ROOT + sandbox.python_inside, "/test"
            (empty := scratch / "empty").mkdir()
            sandbox = replace(sandbox, prefix=empty).with_mount(self.application.folder, _MOVED_TO)
            sandbox, variables = _with_shell(context, sandbox), _MOVED_VARIABLES | variables
            client = client and replace(client, argv=[*map(_in_moved_folder, client.argv)])
        service = Program(self._command(sandbox, python, top, scratch / "test"), workdir)
        return sandbox, simulate.supervisor_command(python, service, client, {}), variables

    def _command(self, sandbox: Sandbox, python: str, top: str, workdir: Path) -> list[str]:
        """Return what starts the application, whose tree the sandbox shows at `top`."""
        application, command = self.application, [f"{_MOVED_TO}/{stage.LAUNCHER}"]
        if sandbox.weak_loader or sandbox.emulator:  # qemu cannot run this machine's shell
            script = [top + application.script] if application.script else []
            command = [python, *script, *application.settings.arguments]
        if not application.script:
            (workdir / "test.py").write_bytes(self.fallback)
            command.append("test.py")
        needs_qemu = sandbox.emulator and not sandbox.profile.is_cross  # it follows no child
        return [qemu.PROGRAM, *command] if needs_qemu else command


def _in_moved_folder(word: str) -> str:
    """Return a word of a command, with a path into Python's prefix led to the moved folder."""
    return _MOVED_ROOT + word if word.startswith(f"{PREFIX}/") else word


def _with_shell(context: Context, sandbox: Sandbox) -> Sandbox:
    """Return a sandbox that also has this machine's /bin/sh, whose libraries lie out of the way."""
    folders = [Path("/", each) for each in library_folders("x86_64")]
    key = fingerprint(file_digest(_SHELL))
    shell = qemu.with_own_libraries(context, _SHELL, folders, key, _SHELL_FOLDER)
    return sandbox.with_mount(shell.parent, _SHELL_FOLDER).with_mount(shell, str(_SHELL))


def finish(context: Context, application: Application) -> None:
    """Compile the application's own modules, and write the launcher."""
    root, folder = application.staged.root, application.folder
    app = inside(root, stage.APP)
    checks.check_time_zone(root, application.environment)
    settings = application.settings
    if any(each != inside(root, application.script or "") for each in app.rglob("*.py")):
        compile_bytecode(context, get_python(context, application.sandbox.python), app, stage.APP)
    portable.write_launcher(
        folder, application.start, settings.arguments, settings.environment or {}
    )
    (folder / stage.LAUNCHER).chmod(0o755)
    stage.normalise_modes_and_times([root, app, *app.rglob("*"), folder / stage.LAUNCHER])
