"""`--as lambda`: a function's zip for AWS Lambda's own Python, and a test of its handler."""

import json
import re
import shutil
import stat
import time
import zipfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from buildkit.audit.system_libraries import CXX_RUNTIME_PACKAGE
from buildkit.bundle import stage
from buildkit.bundle.application import Application, Format
from buildkit.bundle.formats.tar import documents_of, members_of, mode_of
from buildkit.bundle.settings import BundleSettings
from buildkit.bundle.simulate import possible_secrets
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import DEFAULT_EPOCH, inside, parse_json, read_text, source_date_epoch
from buildkit.core.redaction import mask
from buildkit.core.versions import is_free_threaded, version_key
from buildkit.sandbox.test import SmokeResult, abi_error
from buildkit.target.load import load_profile
from buildkit.target.profile import Profile, Python
from buildkit.toolchain.python import choose_python

# AWS's quotas, in which a megabyte is 2**20 bytes.
_MOST_UNZIPPED_BYTES, _MOST_UPLOADED_BYTES, _MOST_RESPONSE_BYTES = 250 << 20, 50 << 20, 6 << 20
_MOST_SECONDS = 900
_OLDEST_PYTHON = "3.10"
_PROFILES = {"x86_64": "lambda", "aarch64": "lambda-aarch64"}
_ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "arm64"}
_TASK_ROOT = "/var/task"
_CALLER = Path(__file__).parents[2] / "sandbox/guest/call_handler.py"


class LambdaFunction(Format):
    """A zip with the packages and the application side by side, as Lambda imports them."""

    suffix = ".zip"
    default_profile = _PROFILES["x86_64"]
    runs_launcher = False

    def choose_profile(self, context: Context, settings: BundleSettings) -> Profile:
        _check_settings(settings)
        profile = super().choose_profile(context, settings)
        runtime = load_profile(_PROFILES[profile.arch])
        python = choose_python(profile if profile.python.version else runtime, settings.python)
        if is_free_threaded(python) or version_key(python) < version_key(_OLDEST_PYTHON):
            raise InputError(
                f"AWS Lambda has no runtime for Python {python}.",
                f"Choose {_OLDEST_PYTHON} or later with --python, or make an image with --as oci.",
            )
        profile, runtime = (load_profile(each, python=python) for each in (profile, runtime))
        libc = profile.libc
        if libc.kind != "glibc" or version_key(libc.version) > version_key(runtime.libc.version):
            raise InputError(
                f"Profile '{profile.name}' is for {libc.kind} {libc.version}, and Lambda runs "
                f"Python {python} on glibc {runtime.libc.version}.",
                f"Use --profile {runtime.name}.",
            )
        return profile.model_copy(update={"python": Python(version=python)})

    def write(self, context: Context, application: Application, file: Path) -> SmokeResult | None:
        files, sandbox = _function_files(application), application.sandbox
        if _size_of(files) >= _MOST_UNZIPPED_BYTES:
            files = _without_bytecode(files)
            context.note("The bytecode is left out to save space, so a cold start takes longer.")
        if _size_of(files) >= _MOST_UNZIPPED_BYTES:
            raise _too_large(files)
        _write_zip(files, file)
        if (size := file.stat().st_size) > _MOST_UPLOADED_BYTES:
            context.warn(
                f"The zip has {_megabytes(size)}. Lambda takes one over 50 MB only from S3."
            )
        handler = _handler_of(application.settings)
        context.note(
            f"Deploy it with --runtime python{sandbox.python} --handler {handler} "
            f"--architectures {_ARCHITECTURES[sandbox.profile.arch]}"
        )
        if names := ", ".join(application.settings.environment or ()):
            context.warn(f"A zip holds no variables. Set {names} in the function's configuration.")
        return _call(context, application, file, handler) if application.settings.test else None


def _check_settings(settings: BundleSettings) -> None:
    """Fail on a bad handler or event, and on options that only a program has a use for."""
    unused = {
        "--module": settings.module,
        "--console-script": settings.console_script,
        "--arg": settings.arguments,
        "--test-command": settings.test_command,
    }
    if given := [option for option, value in unused.items() if value]:
        raise InputError(
            f"Lambda calls a function, so {given[0]} does not apply.",
            "Name the function with --handler, and its input with --event.",
        )
    if not re.fullmatch(r"\w[\w./-]*\.\w+", _handler_of(settings)):
        raise InputError(
            "The function's handler is not named, or not as MODULE.FUNCTION.",
            "Pass its file with --script, or name it as in --handler app.handler.",
        )
    _event_of(settings)


def _handler_of(settings: BundleSettings) -> str:
    """Return --handler, or else the script's `lambda_handler` or `handler`."""
    if settings.handler or not settings.script:
        return settings.handler or ""
    has_usual_name = re.search(r"\blambda_handler\b", read_text(settings.script))
    return f"{settings.script.stem}.{'lambda_handler' if has_usual_name else 'handler'}"


def _event_of(settings: BundleSettings) -> str:
    """Return the JSON of the event to test with."""
    file = settings.event
    try:
        return json.dumps(parse_json(read_text(file), file) if file else {})
    except ValueError as error:
        raise InputError(f"The event {file} is not JSON: {error}.", "Correct it.") from None


def _function_files(application: Application) -> dict[str, Path]:
    """Return the zip's files by their names."""
    packages = _files_in(application.packages)
    if CXX_RUNTIME_PACKAGE in map(_module_of, packages):
        raise CheckFailedError(
            "A backported wheel needs a newer C++ runtime than Lambda's. That must be loaded when "
            "Python starts, which a function's zip cannot arrange.",
            "Choose a newer Python, or pass --no-backport.",
        )
    own = _files_in(inside(application.staged.root, stage.APP))
    if shared := sorted({*map(_module_of, packages)} & {*map(_module_of, own)} - {"__pycache__"}):
        raise InputError(
            f"Both the application and a package have {', '.join(shared)}, and in a function's zip "
            "they share one folder.",
            "Rename the application's.",
        )
    documents = documents_of(application, ".about")
    return packages | own | {name: path for name, path in documents.items() if path.is_file()}


def _write_zip(files: Mapping[str, Path], file: Path) -> None:
    moment = time.gmtime(max(source_date_epoch(), DEFAULT_EPOCH))[:6]
    with zipfile.ZipFile(file, "w") as archive:
        for name, path in sorted(files.items()):
            entry = zipfile.ZipInfo(name, moment)
            entry.external_attr = (stat.S_IFREG | mode_of(path.resolve())) << 16
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)


def _call(context: Context, application: Application, file: Path, handler: str) -> SmokeResult:
    """Call the handler from the unpacked zip, which is read-only, with no other packages."""
    context.step(f"Calling {handler}")
    settings, sandbox = application.settings, application.sandbox
    timeout = settings.timeout or _MOST_SECONDS
    with context.scratch() as scratch:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                Path(archive.extract(entry, scratch / "task")).chmod(entry.external_attr >> 16)
        (work := scratch / "work").mkdir()
        (work / "event.json").write_text(_event_of(settings))
        shutil.copy(_CALLER, work)
        task = str(scratch / "task") if sandbox.weak_loader else _TASK_ROOT
        arguments = [handler, str(timeout), str(_MOST_RESPONSE_BYTES)]
        result = sandbox.with_mount(scratch / "task", task).run(
            [sandbox.python_inside, "-S", _CALLER.name, *arguments],
            work,
            variables={"LAMBDA_TASK_ROOT": task, "LD_LIBRARY_PATH": f"{task}:{task}/lib"},
            secrets=settings.environment,
            timeout=timeout,
        )
        secrets = possible_secrets(settings.environment or {}).values()
        result = replace(result, output=mask(result.output, secrets))
        if not (result.ok and (work / "returned").exists()):
            fault = f"took over {timeout:g} seconds" if result.timed_out else "failed"
            raise CheckFailedError(
                f"The handler {handler} {fault} {sandbox.describe()}:\n{result.tail(20)}",
                "Name the handler with --handler, and give it an event with --event. List boto3 in "
                "the requirements if it is used. If it needs the network, pass --no-test.",
            )
    if reason := abi_error(result.output):
        raise CheckFailedError(f"{result.tail(20)}\n{reason}", "Pin releases that suit each other.")
    return SmokeResult(
        passed=True,
        output=result.output,
        isolation=sandbox.isolation,
        glibc=sandbox.system.version,
        python=sandbox.python,
        summary=f"The handler {handler} returned {sandbox.describe()}.",
        libc=f"glibc {sandbox.system.version}",
        sandbox_proved=not sandbox.weak_loader,
    )


def _megabytes(size: int) -> str:
    return f"{size / (1 << 20):.1f} MB"


def _files_in(folder: Path) -> dict[str, Path]:
    return {name[1:]: path for name, path in members_of(folder, "").items() if path.is_file()}


def _without_bytecode(files: Mapping[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if "__pycache__/" not in name}


def _module_of(name: str) -> str:
    return name.partition("/")[0].removesuffix(".py")


def _size_of(files: Mapping[str, Path]) -> int:
    return sum(path.stat().st_size for path in files.values())


def _too_large(files: Mapping[str, Path]) -> CheckFailedError:
    sizes = Counter[str]()
    for name, path in files.items():
        sizes[_module_of(name)] += path.stat().st_size
    largest = ", ".join(f"{name} ({_megabytes(size)})" for name, size in sizes.most_common(5))
    return CheckFailedError(
        f"The function has {_megabytes(sizes.total())} unzipped, and Lambda allows 250 MB. The "
        f"largest parts are {largest}.",
        "Leave files out with --exclude, or have the function fetch its data from S3.",
    )
