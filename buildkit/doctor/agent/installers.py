"""Read the records in which pip and conda list what they have installed."""

from __future__ import annotations

import base64
import csv
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from buildkit.doctor.agent.disk import Disk, real

_REQUIRES = re.compile(r"(?im)^Requires-Dist:\s*([\w.-]+)[^;\n]*(?:;(.*))?")


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Install:
    """One installer's record of one package."""

    def __init__(self, installer: str, name: str, version: str, record: Path) -> None:
        self.installer, self.name, self.version, self.record = installer, name, version, record
        self.files: dict[Path, tuple[str, str]] = {}
        """The hash algorithm and digest of each file. Both are empty where none is recorded."""

    def differs(self, file: Path, disk: Disk) -> bool:
        """Return whether the file is missing or no longer has its recorded hash."""
        algorithm, digest = self.files[file]
        return bool(digest) and disk.digest(file, algorithm) not in (digest, None)

    def describe(self) -> dict[str, Any]:
        fields = ("installer", "name", "version", "record")
        return {field: str(getattr(self, field)) for field in fields}


class Installers:
    """All the records on sys.path and in the conda prefixes."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._pip_records = [
            entry
            for folder in unique(map(Path, sys.path))
            for entry in disk.entries(folder)
            if entry.suffix.lower() in (".dist-info", ".egg-info")
        ]
        self._conda_records = [
            entry
            for prefix in prefixes()
            for entry in disk.entries(prefix / "conda-meta")
            if entry.suffix == ".json"
        ]

    def distributions(self, names: Iterable[str]) -> list[Install]:
        """Return the Python distributions with these names, in the order of sys.path."""
        wanted = set(map(normalised, names))
        records = (r for r in self._pip_records if normalised(r.stem.split("-")[0]) in wanted)
        return [self._from_pip(record) for record in records]

    def dependencies(self, distribution: Path) -> dict[str, dict[str, Any]]:
        """Return what a distribution requires at any depth, with its installed extras."""
        records = {normalised(r.stem.split("-")[0]): r for r in reversed(self._pip_records)}
        found: dict[str, dict[str, Any]] = {}
        queue = [distribution]
        for record in queue:
            for name, marker in _REQUIRES.findall(self._headers(record)):
                name, is_direct = normalised(name), record is distribution
                other = records.get(name)
                # A marker is not evaluated: what is installed may be in use either way.
                is_wanted = not marker or (other and (is_direct or "extra" not in marker))
                if is_wanted and other != distribution and (name not in found or is_direct):
                    is_required = is_direct and "extra" not in marker
                    is_required |= found.get(name, {}).get("is_required", False)
                    version = self._version(other) if other else None
                    queue += [other] if other and name not in found else []
                    found[name] = {"version": version, "is_required": is_required}
        return found

    def conda_packages(self, names: Iterable[str]) -> list[Install]:
        wanted = set(map(normalised, names))
        records = (r for r in self._conda_records if normalised(r.stem.rsplit("-", 2)[0]) in wanted)
        return [install for install in map(self._from_conda, records) if install]

    def owner(self, file: Path, likely: list[Install]) -> Install | None:
        """Return the install that lists the file, and of several, one whose hash it still has."""
        owners = [install for install in likely if file in install.files]
        if not owners:
            name = os.fsencode(file.name)
            metas = (meta for parent in file.parents for meta in parent.glob("conda-meta/*.json"))
            from_conda = [self._from_conda(m) for m in metas if name in self._disk.read(m)]
            # Another environment's copy can be on LD_LIBRARY_PATH.
            nearby = (record for parent in file.parents for record in parent.glob("*.dist-info"))
            records = dict.fromkeys([*self._pip_records, *nearby])
            from_pip = [self._from_pip(r) for r in records if name in self._listed(r)]
            owners = [each for each in (*from_conda, *from_pip) if each and file in each.files]
        return min(owners, key=lambda install: install.differs(file, self._disk), default=None)

    def _listed(self, record: Path) -> bytes:
        return self._disk.read(record / "RECORD")

    def _headers(self, record: Path) -> str:
        text = self._disk.text(record / "METADATA") or self._disk.text(record / "PKG-INFO")
        return text.replace("\r\n", "\n").partition("\n\n")[0]

    def _version(self, record: Path) -> str:
        stated = re.search(r"(?im)^Version:\s*(\S+)", self._headers(record))
        return stated[1] if stated else [*record.stem.split("-"), ""][1]

    def _from_pip(self, record: Path) -> Install:
        name, version = record.stem.partition("-")[0], self._version(record)
        by_conda = self._disk.text(record / "INSTALLER").strip().lower() == "conda"
        install = Install("conda" if by_conda else "pip", normalised(name), version, record)
        with suppress(csv.Error):
            for row in csv.reader(self._disk.text(record / "RECORD").splitlines()):
                if len(row) >= 2 and "\0" not in row[0]:
                    file = Path(os.path.normpath(record.parent / row[0]))
                    install.files[file] = _hexadecimal(row[1])
        return install

    def _from_conda(self, record: Path) -> Install | None:
        try:
            fields = json.loads(self._disk.text(record))
            install = Install("conda", fields["name"], fields["version"], record)
            install.files = {record.parent.parent / name: ("", "") for name in fields["files"]}
            for entry in fields.get("paths_data", {}).get("paths", ()):
                # Files that name the prefix are rewritten as they are installed.
                unchanged = None if entry.get("prefix_placeholder") else entry.get("sha256")
                digest = entry.get("sha256_in_prefix") or unchanged
                file = record.parent.parent / entry["_path"]
                if digest and file in install.files and entry.get("path_type") != "softlink":
                    install.files[file] = "sha256", digest
        except (ValueError, KeyError, TypeError, AttributeError):
            self._disk.unreadable.setdefault(str(record), "It is not a valid conda record")
            return None
        return install


def prefixes() -> list[Path]:
    named = (sys.prefix, sys.base_prefix, os.environ.get("CONDA_PREFIX"))
    return unique(Path(prefix) for prefix in named if prefix)


def unique(paths: Iterable[Path]) -> list[Path]:
    """Return the real paths in order, each once."""
    return list(dict.fromkeys(map(real, paths)))


def _hexadecimal(recorded: str) -> tuple[str, str]:
    """Split a RECORD's hash into its algorithm and a hexadecimal digest."""
    algorithm, _, digest = recorded.partition("=")
    algorithm = algorithm.lower()
    if algorithm in hashlib.algorithms_guaranteed and not algorithm.startswith("shake"):
        if re.fullmatch(r"[0-9a-f]{64}", digest):  # some tools write it so
            return algorithm, digest
        with suppress(ValueError):
            return algorithm, base64.urlsafe_b64decode(digest + "==").hex()
    return "", ""
