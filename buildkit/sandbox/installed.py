"""Install wheels with their bytecode, once each, in the cache, and link them into one prefix.

`run`, `test`, `wheelhouse` and `bundle` all get their packages here. No code of a wheel runs on the
way, and the sandbox shows the result read-only or as a copy, so a test cannot change the cache.
"""

import configparser
import filecmp
import os
import shutil
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.binary.wheel import Wheel, is_inert, is_stray, read_metadata, statements
from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError, CheckFailedError, InputError
from buildkit.core.files import file_digest, link_tree, scan_tree
from buildkit.core.ledger import Ledger
from buildkit.core.leftovers import KEYED
from buildkit.core.prune import expire, keep_latest
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.toolchain.python import TargetPython

_LAYOUT_FORMAT = 2
_KEPT_OF_A_KIND, _DAYS_KEPT_UNUSED = 4, 14
_MOST_THREADS = 8
_WORTH_REMEMBERING = 4 << 20  # bytes
_CLOCK_TICK_SECONDS = 2  # of the coarsest file systems
# Bytecode can depend on what its process has compiled before, so the files alone decide how they
# are shared out among processes.
_BYTES_FOR_A_PROCESS, _MOST_PROCESSES = 1 << 20, 4
_NOT_COMPILED = frozenset({"site-packages", "tests", "idlelib", "turtledemo"})
_COMPILE = """
import errno, gc, importlib.util, os, py_compile, sys
gc.disable()
folder, seen_as, output = sys.argv[1:]
for path in os.fsdecode(open("modules", "rb").read()).split("\\0"):
    try:
        py_compile.compile(
            f"{folder}/{path}", f"{output}/{importlib.util.cache_from_source(path)}",
            f"{seen_as}/{path}", doraise=True,
            invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
    except py_compile.PyCompileError:
        pass  # a template, say
    except OSError as error:  # a file named __pycache__ may be in the way
        if error.errno not in (errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
"""


@dataclass(frozen=True)
class Distribution:
    """One wheel to install."""

    project: str
    sha256: str
    lay_out: Callable[[Path], None]
    """Puts its files into an empty prefix."""
    is_kept: bool = True
    """Whether it may stay in the cache."""

    @classmethod
    def of(cls, context: Context, wheel: Wheel, python: str) -> "Distribution":
        """Describe a wheel file. One that a build has just made is tested once, and not kept."""
        place = wheel.path.resolve()
        is_kept = not any(place.is_relative_to(context.home / it) for it in ("builds", "tmp"))
        # Each test links the cache's own wheels, which changes their status.
        is_in_cache = place.is_relative_to(context.home)
        sha256 = wheel.sha256 if is_in_cache else _remembered_digest(context, wheel)

        def lay_out(prefix: Path) -> None:
            unpack(wheel.path, prefix, python)
            if file_digest(wheel.path) != sha256:  # or it would pass for the earlier one
                cause = f"{wheel.path} has changed since this command started."
                raise InputError(cause, "Run the command again.")

        return cls(wheel.project, sha256, lay_out, is_kept)


def _remembered_digest(context: Context, wheel: Wheel) -> str:
    """Return a wheel's SHA-256. A large file is read again only once its status has changed.

    As git does, this trusts `st_ctime`, which no program can set back. A file that is seconds old
    is not remembered, since a write within one tick of the clock would leave no trace.
    """
    status = wheel.path.stat()
    if status.st_size < _WORTH_REMEMBERING or time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:
        return wheel.sha256

    def remember(folder: Path) -> None:
        (folder / "sha256").write_text(file_digest(wheel.path))

    key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    with cached_tree(context, f"digest-{fingerprint(wheel.path.resolve())}", key, remember) as kept:
        return (kept / "sha256").read_text()


def unpack(wheel: Path, prefix: Path, python: str) -> None:
    """Lay the wheel's files out under `prefix` as pip would in that Python's own."""
    import installer  # a warm cache needs none of it
    from installer.destinations import SchemeDictionaryDestination
    from installer.exceptions import InstallerError
    from installer.records import InvalidRecordEntry
    from installer.sources import WheelFile

    # installer asserts on some malformed metadata, and zipfile has no common base for its errors.
    damage = (
        *(AssertionError, EOFError, FileExistsError, KeyError, NotADirectoryError, RuntimeError),
        *(ValueError, InstallerError, InvalidRecordEntry),
        *(configparser.Error, zipfile.BadZipFile, zlib.error),
    )
    packages = str(site_packages(prefix, python))
    schemes = {
        "purelib": packages,
        "platlib": packages,
        "scripts": str(prefix / "bin"),
        "headers": str(prefix / "include"),
        "data": str(prefix),
    }
    destination = SchemeDictionaryDestination(schemes, f"{PREFIX}/bin/python", "posix")
    read_metadata(wheel)  # for its checks, which installer lacks
    warnings.filterwarnings("ignore", "Skip installing", RuntimeWarning)  # a wheel's own bytecode
    try:
        with WheelFile.open(wheel) as source:
            installer.install(source, destination, {"INSTALLER": b"buildkit\n"})
    except damage as error:
        reason = str(error).partition("\n")[0].rstrip(".") or "its metadata is malformed"
        raise InputError(
            f"{wheel} is not a valid wheel: {reason}.", "Download or build it again."
        ) from error


def compile_bytecode(
    context: Context, python: TargetPython, folder: Path, seen_as: str, output: Path | None = None
) -> None:
    """Compile the modules below `folder`, but for those in folders such as `tests`.

    `python` is this machine's, since bytecode suits every processor. `seen_as` is the folder's path
    on the target. The result goes beside the source, or into `output`. It is checked against its
    source's hash, so it outlasts a copy, and yields to an edit.
    """
    sizes: dict[str, int] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if each not in _NOT_COMPILED]
        for file in (f"{parent}/{each}" for each in names if each.endswith(".py")):
            sizes[file.removeprefix(f"{folder}/")] = os.lstat(file).st_size
    if not sizes:
        return
    count = min(_MOST_PROCESSES, len(sizes), sum(sizes.values()) // _BYTES_FOR_A_PROCESS + 1)
    env = process.clean_environment(PYTHONHASHSEED="0")

    def compile_share(number: int) -> None:
        with context.scratch() as scratch:
            share = os.fsencode("\0".join(sorted(sizes)[number::count]))
            (scratch / "modules").write_bytes(share)
            places = (folder.absolute(), seen_as, (output or folder).absolute())
            command = (python.executable, "-B", "-S", "-c", _COMPILE, *places)
            # Not in `folder`, whose modules Python would import in place of its own.
            result = process.run(command, env=env, cwd=scratch)
        if not result.ok:
            cause = f"Cannot compile bytecode:\n{result.tail(5)}"
            raise BuildFailedError(cause, "Check the free space on the disk.")

    process.in_parallel(compile_share, range(count), count)


def add_library_bytecode(context: Context, python: TargetPython, of: str, prefix: Path) -> None:
    """Give the standard library in `prefix` its bytecode. `of` names the build that it is from.

    conda-forge's own is checked by date, and most of it is out of date once it is installed.
    """
    library, seen_as = (site_packages(top, python.version).parent for top in (prefix, Path(PREFIX)))

    def fill(entry: Path) -> None:
        compile_bytecode(context, python, library, str(seen_as), entry / "library")

    key = fingerprint(_LAYOUT_FORMAT, of, python.prefix.name)
    link_tree(context.cached("sandbox", f"library-bytecode-{key}", fill) / "library", library)


@contextmanager
def installed_files(
    context: Context, distribution: Distribution, python: TargetPython
) -> Iterator[Path]:
    """Yield a prefix with only this wheel's files and bytecode, for use within the block."""

    def install(prefix: Path) -> None:
        distribution.lay_out(prefix)
        folder, seen_as = (site_packages(top, python.version) for top in (prefix, Path(PREFIX)))
        compile_bytecode(context, python, folder, str(seen_as))

    if not distribution.is_kept:
        with context.scratch() as scratch:
            install(scratch)
            yield scratch
        return
    kind = f"wheel-{distribution.project}-{python.version}"
    with cached_tree(context, kind, [distribution.sha256, python.prefix.name], install) as prefix:
        yield prefix


def install_into(
    context: Context, prefix: Path, distributions: Sequence[Distribution], python: TargetPython
) -> None:
    """Link the files of the distributions into `prefix`. Of two with one file, the later wins.

    This fails if two of them put different code or package data at one path: pip overwrites such a
    file in silence, and its order depends on how the set was asked for.
    """

    def prepare(distribution: Distribution) -> None:
        with installed_files(context, distribution, python):
            pass

    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)) + 1)
    process.in_parallel(prepare, [each for each in distributions if each.is_kept], threads)
    site, owners = site_packages(prefix, python.version), dict[str, str]()
    for each in distributions:
        with installed_files(context, each, python) as files:
            _check_shared_files(each.project, site_packages(files, python.version), site, owners)
            try:
                link_tree(files, prefix)
            except (FileExistsError, IsADirectoryError) as error:
                raise CheckFailedError(
                    f"{each.project} installs {Path(error.filename).relative_to(prefix)} where "
                    "another package has it too, one as a file and one as a folder.",
                    "Leave one of the two out.",
                ) from error


def unshare_files(prefix: Path) -> None:
    """Replace each hard link with a copy, so that writing to it cannot change the cache."""
    for file in scan_tree(prefix):
        if file.is_file(follow_symlinks=False) and file.stat().st_nlink > 1:
            Path(shutil.copy2(file, prefix / ".copy")).replace(file)


@contextmanager
def cached_tree(
    context: Context, kind: str, key: Sequence[object], make: Callable[[Path], None]
) -> Iterator[Path]:
    """Yield the folder that `make` fills once for `key`. Nothing else may write to it.

    Only the latest few of each `kind` stay in the cache, so that rebuilt wheels do not pile up, and
    a new folder displaces any that has long been unused.
    """

    def fill(entry: Path) -> None:
        keep_latest(context, f"{cache.INSTALLED}/{kind}-{'[0-9a-f]' * 12}", _KEPT_OF_A_KIND)
        expire(context, f"{cache.INSTALLED}/{KEYED}", _DAYS_KEPT_UNUSED)
        (entry / "tree").mkdir()
        make(entry / "tree")

    entry = context.folder(cache.INSTALLED) / f"{kind}-{fingerprint(_LAYOUT_FORMAT, *key)}"
    with cache.borrowing(entry):
        if cache.is_complete(entry) and (
            cache.find_damaged_file(entry, contents=False) or not cache.is_relocated(entry)
        ):
            cache.unseal(entry)  # so that it is made again, and no path in a wheel is rewritten
        aside = replace(context, ledger=Ledger())  # it may be gone when the command ends
        yield aside.cached(cache.INSTALLED, entry.name, fill) / "tree"


def _check_shared_files(project: str, new: Path, site: Path, owners: dict[str, str]) -> None:
    """Fail if a file in `new` conflicts with one in `site`. Note in `owners` whose each file is."""
    for parent, folders, names in os.walk(new):
        folders[:] = sorted({*folders} - {"__pycache__"})
        for name in (f"{parent}/{each}".removeprefix(f"{new}/") for each in sorted(names)):
            other, owners[name] = owners.get(name), project
            if (
                other
                and not is_stray(name, (other, project))
                and _conflict(new / name, site / name)
            ):
                raise CheckFailedError(
                    f"{other} and {project} both install {name}, with different contents, "
                    "so what works depends on the order in which pip installs them.",
                    "Leave one of the two out.",
                )


def _conflict(one: Path, other: Path) -> bool:
    """Whether it matters which of two copies of a file is installed."""
    if filecmp.cmp(one, other, shallow=False):
        return False
    if one.suffix != ".py":
        return not is_inert(one.name, b"")
    sources = (one.read_bytes(), other.read_bytes())
    is_same_code = statements(sources[0]) == statements(sources[1])
    return not (is_same_code or all(is_inert(one.name, each) for each in sources))
