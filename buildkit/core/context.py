"""The `Context` that every step is given: the cache, the progress listener and the ledger.

Library code never prints. It sends an `Event` to the context's listener.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Literal

from buildkit.core import cache
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import expand_home, remove_tree
from buildkit.core.ledger import Input, Kind, Ledger
from buildkit.core.leftovers import SCRATCH_PREFIX, tidy_cache
from buildkit.core.process import check_interrupt
from buildkit.core.redaction import redact

_LOCK_POLL_SECONDS = 0.05
_NO_HOME = Path("/nonexistent/buildkit")  # not an error yet, since many commands need no cache
_tidied: set[Path] = set()


@dataclass(frozen=True)
class Event:
    """A new step, progress within it (`done` of `total`), a remark, or a line of the log."""

    kind: Literal["step", "progress", "note", "warning", "output"]
    message: str
    done: int = 0
    total: int = 0
    is_percent: bool = field(default=False, kw_only=True)
    """`done` is a percentage, as make reports it, and no count of files."""
    phase: str = field(default="", kw_only=True)
    """For a step, the heading under which its time is reported, such as "compiling"."""


Listener = Callable[[Event], None]


def without_repeats(listener: Listener | None) -> Listener:
    """Return a listener that passes each note and warning on only once."""
    seen: set[Event] = set()

    def listen(event: Event) -> None:
        if listener and event not in seen:
            listener(event)
        if event.kind in ("note", "warning"):
            seen.add(event)

    return listen


def default_home() -> Path:
    """Return the cache's folder: BUILDKIT_HOME, or else one in the user's cache."""
    if configured := os.environ.get("BUILDKIT_HOME"):
        return expand_home(configured).resolve()
    from platformdirs import user_cache_path

    with suppress(RuntimeError):
        if (home := user_cache_path("buildkit")).parts[0] != "~":
            return home.resolve()
    return _NO_HOME


def fingerprint(*parts: object) -> str:
    """Return a short hash of exactly these values, as for the name of a cache entry."""
    return sha256(repr(parts).encode(errors="surrogateescape")).hexdigest()[:12]


@dataclass(frozen=True)
class Context:
    """The cache folder, the progress callback, and whether the network may be used."""

    home: Path = field(default_factory=default_home)
    listener: Listener | None = None
    offline: bool = False
    require_sandbox: bool = field(default=False, kw_only=True)
    """Fail where namespaces are forbidden, in place of the weaker check."""
    verbose: bool = field(default=False, kw_only=True)
    """Tell the listener of every line that goes into the log."""
    recipes: Sequence[Path] = field(default=(), kw_only=True)
    """The user's own recipes, which are found by name before the built-in ones."""
    job_slot: Path | None = field(default=None, kw_only=True, repr=False)
    """Runs a compiler within the jobs that several builds share."""
    outputs: tuple[Path, ...] = field(default=(), kw_only=True, repr=False)
    """The folders that the command writes its results to. They are no part of any source."""
    ledger: Ledger = field(default_factory=Ledger, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "home", Path(self.home).resolve())
        object.__setattr__(self, "recipes", tuple(map(expand_home, self.recipes)))

    def writing_to(self, folder: Path) -> "Context":
        """Return the same context, with one more folder among its `outputs`."""
        return replace(self, outputs=(*self.outputs, folder.resolve()))

    def emit(self, event: Event) -> None:
        if self.listener:
            self.listener(replace(event, message=redact(event.message)))

    def step(self, message: str, phase: str = "") -> None:
        self.emit(Event("step", message, phase=phase))

    def progress(
        self, done: int, total: int, message: str = "", *, is_percent: bool = False
    ) -> None:
        self.emit(Event("progress", message, done, total, is_percent=is_percent))

    def note(self, message: str) -> None:
        self.emit(Event("note", message))

    def warn(self, message: str) -> None:
        self.emit(Event("warning", message))

    def output(self, text: str) -> None:
        if self.verbose:
            self.emit(Event("output", text))

    def require_network(self, what: str) -> None:
        """Fail if --offline forbids fetching `what`."""
        if self.offline:
            raise UnavailableError(
                f"{what} is not in the cache, and --offline forbids fetching it.",
                "Where there is a network, run 'buildkit fetch' with the same source and options, "
                "or this command without --offline.",
            )

    def folder(self, *parts: str) -> Path:
        """Return a folder in the cache, created on demand. The first use tidies the cache."""
        if self.home == _NO_HOME:
            raise InputError(
                f"There is no place for the cache: HOME is not set, and user {os.getuid()} has no "
                "home folder.",
                "Set BUILDKIT_HOME to a folder that you can write to.",
            )
        path = self.home.joinpath(*parts)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(
                f"Cannot create {path}: {error.strerror}.",
                "Set BUILDKIT_HOME to a folder that you can write to.",
            ) from error
        if self.home not in _tidied:
            _tidied.add(self.home)
            tidy_cache(self.home, self.lock_if_free)
        return path

    def new_log(self, name: str) -> Path:
        """Return the path for a new log file in the cache."""
        moment = time.strftime("%Y%m%d-%H%M%S")
        return self.folder("logs") / f"{name}-{moment}-{threading.get_native_id()}.log"

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a temporary folder inside the cache."""
        folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=self.folder("tmp")))
        with cache.occupying(folder):
            try:
                yield folder
            finally:
                remove_tree(folder)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Hold a lock against other processes. The kernel frees it if its holder is killed."""
        for attempt in count():
            with self.lock_if_free(name) as free:
                if free:
                    yield
                    return
            if not attempt:
                self.note(f"Waiting for another build or command that is using {name}")
            time.sleep(_LOCK_POLL_SECONDS)
            check_interrupt()

    @contextmanager
    def lock_if_free(self, name: str) -> Iterator[bool]:
        """Like `lock`, but yields False at once if another process holds it."""
        from filelock import FileLock

        lock = FileLock(self.folder("locks") / f"{name}.lock")
        with ExitStack() as stack:
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except TimeoutError:
                free = False
            else:
                free = True
            yield free

    def cached(self, kind: str, name: str, fill: Callable[[Path], Iterable[Input] | None]) -> Path:
        """Return the cache folder `kind/name`, which `fill` populates the first time.

        Entries are filled in place, because compilers and Pythons record their own path. `fill`
        returns what it downloaded.
        """
        entry = self.folder(kind) / name
        cache.hold(entry)
        if cache.inputs_of(entry) is None or not cache.is_relocated(entry):
            with self.lock(f"{kind}-{name}"):
                if cache.inputs_of(entry) is not None:
                    cache.relocate(entry)
                if cache.inputs_of(entry) is None:
                    self._fill(entry, fill)
        self.ledger.entries.add(entry)
        self.ledger.record(cache.inputs_of(entry) or ())
        return entry

    def pinned(
        self,
        kind: str,
        name: str,
        request: tuple[Kind, str],
        fill: Callable[[Path, Sequence[Input]], Iterable[Input]],
    ) -> Path:
        """Like `cached`, for downloads that a lock file may pin. `fill` is given the pins."""
        pins = self.ledger.pins(*request)
        if self.ledger.wants_newer(*request):
            if used := sorted(it for it in self.ledger.used if (it.kind, it.group) == request):
                pins = used
            elif pins or cache.inputs_of(self.home / kind / name) is not None:
                with self.scratch() as trial:  # only a new download shows what is newest
                    pins = sorted(fill(trial, pins))
        if pins and cache.inputs_of(self.home / kind / name) != pins:
            name = f"{name}-{fingerprint(pins)}"
        return self.cached(kind, name, lambda entry: fill(entry, pins))

    def _fill(self, entry: Path, fill: Callable[[Path], Iterable[Input] | None]) -> None:
        cache.unseal(entry)
        remove_tree(entry)
        entry.mkdir()
        try:
            inputs = list(fill(entry) or ())
            self.ledger.record(inputs)  # so that what a lock refuses is not kept
            cache.record_home(entry)
            cache.seal(entry, inputs)
        except BaseException:
            with suppress(OSError):
                remove_tree(entry)
            raise
