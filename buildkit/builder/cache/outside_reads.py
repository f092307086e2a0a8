"""Record what a project's scripts read from outside its source, so that a change there is seen.

A build has an empty home, a clean environment and a copy of the source, so a script reaches other
files only by an absolute path. Python reports the paths that it uses. For CMake, make and the
shell, the paths that the build scripts spell out are taken.
"""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.source.prebuilt import BUILD_SCRIPT
from buildkit.core.context import fingerprint
from buildkit.core.files import file_digest, text_if_readable, walk_files, write_if_changed

_RECORD = "outside-inputs.json"
_AT_START = "watcher/at-start.json"
_WATCHER = Path(__file__).with_name("outside_reads_worker.py")
_BARE_PATH = re.compile(r"(?:(?<![^\s\"'(=<,;\[@])|(?<=-[IL]))/[\w.+~@/-]+")
_QUOTED_PATH = re.compile(r"""["'](/[^"'\n\\$*{]+)""")
_HOOK_ARGUMENTS = re.compile(r"/tmp\w{8}/input\.json$")  # pyproject-hooks', which a kill leaves
_VIRTUAL_FOLDERS = ("/dev/", "/proc/", "/sys/")
# Scripts search these for programs and libraries, and would not read all that is in them.
_SYSTEM_FOLDER = re.compile(r"/(tmp|var|var/tmp|etc|opt|home|root|(usr|s?bin|lib\d*)(/.*)?)?")
_MAX_FILES = 5000
_MAX_HASHED_BYTES = 64 << 20


@contextmanager
def watching_scripts(runner: Runner, plan: Plan, workspace: Workspace) -> Iterator[Runner]:
    """Yield a runner for the build, and afterwards record what it has read from outside."""
    (workspace.folder / _RECORD).unlink(missing_ok=True)
    folder, started = workspace.empty("watcher"), time.time_ns()
    (folder / "sitecustomize.py").write_bytes(_WATCHER.read_bytes())
    (folder / "notes").touch()
    named = set() if plan.source.is_built_in else _named_by_scripts(workspace.tree)
    search = os.pathsep.join(filter(None, (str(folder), runner.env.get("PYTHONPATH"))))
    states = _states(workspace, _with_contents(named), started)
    write_if_changed(workspace.folder / _AT_START, json.dumps([started, states]))
    try:
        yield runner.with_env({"PYTHONPATH": search})
    finally:
        _write_record(workspace)


def outside_inputs(workspace: Workspace) -> dict[str, str] | None:
    """Return the state of each outside path that the last build used, or None if unknown."""
    if (workspace.folder / _AT_START).exists():  # that build was killed
        _write_record(workspace)
    with suppress(OSError, ValueError):
        return dict(json.loads((workspace.folder / _RECORD).read_bytes()))
    return None


def are_unchanged(states: Mapping[str, str] | None) -> bool:
    """Tell whether the states are known, and each path is still in its state."""
    return states is not None and all(_state(path) == state for path, state in states.items())


def _write_record(workspace: Workspace) -> None:
    """Turn the watcher's notes into the record, unless they show inputs that cannot be known."""
    started, at_start = json.loads((workspace.folder / _AT_START).read_bytes())
    lines = os.fsdecode((workspace.folder / "watcher/notes").read_bytes()).split("\0")
    noted = {(kind, text) for kind, _, text in (line.partition(" ") for line in set(lines))}
    named = {path for kind, text in noted if kind == "command" for path in _paths_in(text)}
    inputs = {text for kind, text in noted if kind == "file"} | _with_contents(named)
    inputs = {each for each in inputs if not _HOOK_ARGUMENTS.search(each)}
    states = _states(workspace, inputs, started) | at_start
    if ("network", "") not in noted and None not in states.values():
        write_if_changed(workspace.folder / _RECORD, json.dumps(states))
    (workspace.folder / _AT_START).unlink()


def _with_contents(paths: set[str]) -> set[str]:
    """Add /** to each folder, so that its state covers all that is in it."""
    return {f"{path}/**" if os.path.isdir(path) else path for path in paths}  # noqa: PTH112


def _states(workspace: Workspace, paths: set[str], started: int) -> dict[str, str | None]:
    ours = (f"{workspace.folder.parents[1]}/", *_VIRTUAL_FOLDERS)
    return {it: _state(it, started) for it in paths if not f"{it}/".startswith(ours)}


def _named_by_scripts(tree: Path) -> set[str]:
    """Return the absolute paths that the tree's build scripts spell out."""
    scripts = (each for each in walk_files(tree) if BUILD_SCRIPT.fullmatch(each.name))
    return {path for script in scripts for path in _paths_in(text_if_readable(script))}


def _paths_in(text: str) -> set[str]:
    found = {*_BARE_PATH.findall(text), *_QUOTED_PATH.findall(text)}
    paths = {os.path.normpath(each) for each in found if not each.startswith("//")}
    return {it for it in paths if not (_SYSTEM_FOLDER.fullmatch(it) and os.path.isdir(it))}  # noqa: PTH112


def _state(name: str, started: int | None = None) -> str | None:
    """Describe a file, a folder's list of names, or with /** all that is in a folder.

    Returns None for too many files, and for one that has been edited since the build `started`.
    """
    path = Path(name.removesuffix("/**"))
    try:
        if name.endswith("/**"):
            files = sorted(islice(path.rglob("*"), _MAX_FILES))
            states = [(str(each), _state(str(each), started)) for each in files]
            is_known = len(files) < _MAX_FILES and all(state for _, state in states)
            return fingerprint(states) if is_known else None
        status = path.stat()
        if path.is_dir():
            return fingerprint(sorted(each.name for each in path.iterdir()))
        if not path.is_file():
            return "special"
        if started and started < status.st_mtime_ns <= time.time_ns():
            return None
        if status.st_size > _MAX_HASHED_BYTES:
            return fingerprint(status.st_size, status.st_ino, status.st_ctime_ns)
        return file_digest(path)
    except (OSError, ValueError):
        return "unreadable"
