"""Note the files, commands and network that a build's Python uses. It runs as sitecustomize."""

import os
import sys

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120  importing pathlib would slow every start
_seen: set[str] = set()


def _note(kind: str, text: str = "") -> None:
    if (line := f"{kind} {text}\0") not in _seen:
        _seen.add(line)
        try:
            notes = os.open(f"{_FOLDER}/notes", os.O_WRONLY | os.O_APPEND)
        except OSError:
            return
        os.write(notes, os.fsencode(line))
        os.close(notes)


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    if event in ("open", "os.listdir", "os.scandir", "sqlite3.connect"):
        path, flags = arguments[0], arguments[-1]
        writes = event == "open" and isinstance(flags, int) and flags & (os.O_WRONLY | os.O_CREAT)
        if isinstance(path, (str, bytes, os.PathLike)) and not writes:
            name = os.fsdecode(path)
            if name.startswith(("/", "..")) and not name.startswith(_OWN):
                _note("file", os.path.abspath(name))  # noqa: PTH100
    elif event in ("subprocess.Popen", "os.system"):
        _note("command", repr(arguments[:3]))
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        _note("network")


# The workspace, and Python's own files.
_OWN = tuple(f"{each}/" for each in (_FOLDER.rpartition("/")[0], sys.prefix, sys.base_prefix))
if __name__ == "sitecustomize":
    sys.addaudithook(_audit)
