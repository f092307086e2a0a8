"""Read and hash files, and remember those that could not be read."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path


class Disk:
    """File access that never raises. What fails is listed in `unreadable`."""

    def __init__(self) -> None:
        self.unreadable: dict[str, str] = {}
        self._hashes: dict[tuple[str, str], str | None] = {}

    def entries(self, folder: Path) -> list[Path]:
        try:
            return sorted(folder.iterdir())
        except OSError as error:
            self._remember(folder, error)
            return []

    def below(self, folder: Path) -> list[Path]:
        walk = os.walk(folder, onerror=lambda error: self._remember(error.filename, error))
        return sorted(Path(parent, name) for parent, _, names in walk for name in names)

    def read(self, file: Path) -> bytes:
        try:
            return file.read_bytes()
        except OSError as error:
            self._remember(file, error)
            return b""

    def text(self, file: Path) -> str:
        return self.read(file).decode("utf-8-sig", "replace")

    def digest(self, file: Path, algorithm: str = "sha256") -> str | None:
        """Return a file's hexadecimal hash: "" if it is missing, and None if it is unreadable."""
        key = os.path.realpath(file), algorithm
        if key not in self._hashes:
            hasher = hashlib.new(algorithm)
            try:
                with file.open("rb", buffering=0) as stream:
                    for chunk in iter(lambda: stream.read(1 << 18), b""):
                        hasher.update(chunk)
                self._hashes[key] = hasher.hexdigest()
            except OSError as error:
                self._hashes[key] = None if self._remember(file, error) else ""
        return self._hashes[key]

    def _remember(self, path: Path, error: OSError) -> bool:
        """Note why the path cannot be read, and return True, unless it is merely absent."""
        is_absent = isinstance(error, (FileNotFoundError, NotADirectoryError))
        if not is_absent:
            self.unreadable[str(path)] = error.strerror or str(error)
        return not is_absent


def is_file(path: Path) -> bool:
    """Return whether it is a file. `Path.is_file` raises in a folder that may not be entered."""
    return os.path.isfile(path)  # noqa: PTH113


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))
