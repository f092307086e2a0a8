"""Start other programs, and stop them and worker threads on Ctrl-C. No other module starts any.

This module also finds the build tools that are installed with buildkit.
"""

import os
import selectors
import shlex
import shutil
import signal
import site
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from buildkit.core.errors import UnavailableError
from buildkit.core.files import text_if_readable
from buildkit.core.redaction import redact

Argv = Sequence[str | Path]
Item = TypeVar("Item")
Result = TypeVar("Result")

SYSTEM_PATH = "/usr/bin:/bin"
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.1
_PIPE_BYTES = 1 << 20  # the most that a pipe holds
# Leads the child's process group, and ends it when our pipe closes, even if we die by SIGKILL.
# In that case no line comes first, and it keeps the output pipe open for a while. Otherwise SIGPIPE
# could end Ninja before it has passed the signal on to its compilers.
_GUARD = ("/bin/sh", "-c", f"read _ || trap '' TERM; kill -TERM 0; sleep {_GRACE_SECONDS}")
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())

CONAN = (sys.executable, "-P", str(Path(__file__).with_name("conan_worker.py")))
"""The command that runs the Conan that is installed with buildkit."""


@dataclass(frozen=True)
class Completed:
    """A finished program. `output` holds standard output and standard error, interleaved."""

    returncode: int
    output: str
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.returncode == 0

    def tail(self, lines: int = 15) -> str:
        """Return the last lines of the output."""
        return "\n".join(self.output.strip().splitlines()[-lines:])


def run(
    argv: Argv,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    log: Path | None = None,
    on_line: Callable[[str], None] | None = None,
    on_start: Callable[[int], None] | None = None,
    pass_fds: Sequence[int] = (),
    timeout: float | None = None,
) -> Completed:
    """Run a program to its end, and return its output.

    Whatever it started ends with it, or with an interrupt. A daemon that leaves the process group
    lives on, and is not waited for. `on_start` is told the id of the group.
    """
    lines: list[str] = []
    expired = threading.Event()
    with ExitStack() as stack:
        log_file = stack.enter_context(log.open("a", 1, "utf-8", "replace")) if log else None
        if log_file:
            log_file.write(redact(f"$ {shlex.join(map(str, argv))}\n"))
        pipe, write_end = os.pipe()
        stack.callback(os.close, pipe)
        with os.fdopen(write_end, "wb") as output:
            guard = _start(
                _GUARD, env={}, stdin=subprocess.PIPE, stdout=pipe, stderr=pipe, process_group=0
            )
            stack.callback(guard.communicate, b"\n")
            group = guard.pid
            child = _start(
                argv,
                env=clean_environment() if env is None else env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                process_group=group,
            )
        stack.enter_context(child)

        def expire() -> None:
            expired.set()
            _signal_group(group, signal.SIGKILL)

        def has_ended() -> bool:
            check_interrupt()
            return child.poll() is not None

        def all_ended() -> bool:
            return None not in (child.poll(), guard.poll()) and not _signal_group(group, 0)

        if timeout is not None:
            stack.enter_context(_after(timeout, expire))
        try:
            if on_start:
                on_start(group)
            for raw in _lines(pipe, until=has_ended):
                line = raw.decode(errors="replace")
                lines.append(line)
                if log_file:
                    log_file.write(redact(line))
                if on_line:
                    on_line(line.rstrip("\r\n"))
            child.wait()
        except BaseException:
            # Ninja gives each compiler its own group, so it must live to pass the signal on.
            _signal_group(group, signal.SIGTERM)
            deadline = time.monotonic() + _GRACE_SECONDS
            with _after(_GRACE_SECONDS, lambda: _signal_group(group, signal.SIGKILL)):
                list(_lines(pipe, until=lambda: all_ended() or time.monotonic() > deadline + 1))
                child.wait()
            raise
    return Completed(child.returncode, "".join(lines), expired.is_set())


def run_attached(
    argv: Argv,
    *,
    env: Mapping[str, str],
    cwd: Path | None = None,
    pass_fds: Sequence[int] = (),
    timeout: float | None = None,
) -> Completed:
    """Run a program on the caller's terminal, and return the exit code that a shell would."""
    with _start(argv, env=env, cwd=cwd, pass_fds=pass_fds) as child:
        try:
            code = child.wait(timeout)
        except BaseException as error:
            _end_with_descendants(child)
            if isinstance(error, subprocess.TimeoutExpired):
                return Completed(128 + signal.SIGTERM, "", timed_out=True)
            raise
    return Completed(code if code >= 0 else 128 - code, "")


def clean_environment(*path: Path, **variables: str) -> dict[str, str]:
    """Return an environment with none of the caller's variables, and `path` first on PATH."""
    search = os.pathsep.join([*map(str, path), SYSTEM_PATH])
    return {"PATH": search, "LC_ALL": "C.UTF-8", "PYTHONUTF8": "1", **variables}


def import_environment() -> dict[str, str]:
    """Return the variables that `sys.executable` needs to start and to import packages."""
    names = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH")
    kept = {key: os.environ[key] for key in names if key in os.environ}
    return kept | {"PYTHONUSERBASE": site.getuserbase()}


def system_programs(pattern: str) -> list[Path]:
    """Return the programs on SYSTEM_PATH whose names match a glob."""
    return [each for folder in SYSTEM_PATH.split(":") for each in Path(folder).glob(pattern)]


def link_cmake_and_ninja(folder: Path) -> Path:
    """Link buildkit's own CMake and Ninja into `folder`, and return it for use on PATH.

    Their real folder may hold anything else that the user has installed.
    """
    import cmake
    import ninja

    (folder / "cmake").symlink_to(Path(cmake.CMAKE_BIN_DIR, "cmake"))
    (folder / "ninja").symlink_to(Path(ninja.BIN_DIR, "ninja"))
    return folder


def find_patchelf() -> Path:
    """Return patchelf, preferably buildkit's own: a distribution's may be the faulty 0.18."""
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("patchelf") or ():
            if file.name == "patchelf" and (program := Path(str(file.locate()))).is_file():
                return program
    if found := shutil.which("patchelf"):
        return Path(found)
    raise UnavailableError("patchelf is not installed.", "Run: pip install patchelf")


def check_interrupt() -> None:
    """Raise KeyboardInterrupt if this thread has been told to stop."""
    if any(each.is_set() for each in _stops.get()):
        raise KeyboardInterrupt


@contextmanager
def stopped_by(stop: threading.Event) -> Iterator[None]:
    """Let `stop` interrupt this thread's downloads and programs within the block."""
    token = _stops.set((*_stops.get(), stop))
    try:
        yield
    finally:
        _stops.reset(token)


@contextmanager
def thread_pool(threads: int) -> Iterator[Callable[..., Future[Any]]]:
    """Yield the `submit` of a pool whose unfinished work is interrupted when the block ends.

    Only the main thread gets Ctrl-C, so it has to be passed on.
    """
    pool, stop = ThreadPoolExecutor(threads), threading.Event()

    def submit(function: Callable[..., Result], *arguments: object) -> Future[Result]:
        with stopped_by(stop):
            return pool.submit(copy_context().run, function, *arguments)

    try:
        yield submit
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """Map `function` over `items` in threads. Ctrl-C or an error interrupts them all."""
    with thread_pool(threads) as submit:
        futures = [submit(function, item) for item in items]
        return [each.result() for each in futures]


def interruptibly(function: Callable[[], Result]) -> Result:
    """Call a function that may block for long, as on a silent server, and heed interrupts.

    It runs in a thread that an interrupt abandons, so the caller must own what needs cleaning up.
    """
    outcome: Future[Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    check_interrupt()
    threading.Thread(target=work, daemon=True).start()
    while not wait([outcome], _POLL_SECONDS).done:
        check_interrupt()
    return outcome.result()


def _end_with_descendants(child: subprocess.Popen[bytes]) -> None:
    """End a program and all that it started: one by one, since they share our group."""
    parents = {
        int(stat.parent.name): int(fields[1])
        for stat in (each / "stat" for each in Path("/proc").glob("[0-9]*"))
        if (fields := text_if_readable(stat).rpartition(")")[2].split())
    }
    family = [child.pid]
    for member in family:
        family += [each for each, parent in parents.items() if parent == member]
    for number in (signal.SIGTERM, signal.SIGKILL):
        child.send_signal(number)
        for member in family[1:]:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(member, number)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)


def _start(argv: Argv, **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen([str(part) for part in argv], **options)
    except (FileNotFoundError, PermissionError) as error:
        raise UnavailableError(
            f"Cannot start {argv[0]}: {error.strerror}.",
            "Check that it is installed, and on a file system that allows execution.",
        ) from error


def _lines(pipe: int, *, until: Callable[[], bool]) -> Iterator[bytes]:
    """Yield a pipe's lines until it ends or `until` is true. A daemon may keep it open for good."""
    rest, last = b"", False
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while not last:
            last = until()
            if selector.select(0 if last else _POLL_SECONDS):
                if not (chunk := os.read(pipe, _PIPE_BYTES)):
                    break
                *whole, rest = (rest + chunk).split(b"\n")
                yield from (line + b"\n" for line in whole)
    if rest:
        yield rest


@contextmanager
def _after(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Call `action` if the block takes longer than this."""
    timer = threading.Timer(seconds, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _signal_group(group: int, number: int) -> bool:
    """Send a signal to a process group, and return whether it still has members."""
    with suppress(ProcessLookupError):
        os.killpg(group, number)
        return True
    return False
