"""Which file this machine's loader would take for each library that a binary needs."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections import deque
from pathlib import Path

from buildkit.doctor.agent.disk import Disk, is_file, real
from buildkit.doctor.agent.tables import NEEDED, RPATH, RUNPATH, SONAME, Tables

_ORIGIN = re.compile(r"\$(?:ORIGIN\b|\{ORIGIN\})")
_MUSL_FOLDERS = "/lib:/usr/local/lib:/usr/lib"


class Linker:
    def __init__(self, disk: Disk, is_glibc: bool) -> None:
        self._tables: dict[Path, Tables] = {}
        self._is_glibc = is_glibc
        self.library_path = _folders(os.environ.get("LD_LIBRARY_PATH", ""))
        arch = platform.machine()
        if is_glibc:
            listed = re.findall(rb"(?<=\0)/[^\0]+", disk.read(Path("/etc/ld.so.cache")))
            self.cached = [Path(os.fsdecode(path)) for path in listed]
            defaults = ":".join(f"/lib{x}:/usr/lib{x}" for x in (f"/{arch}-linux-gnu", "64", ""))
        else:
            self.cached = []
            defaults = disk.text(Path(f"/etc/ld-musl-{arch}.path")) or _MUSL_FOLDERS
        self._defaults = _folders(defaults.replace("\n", ":"))
        python = real(Path(sys.executable))
        self._machine = self.tables(python).machine
        preloaded = map(Path, re.split(r"[: ]", os.environ.get("LD_PRELOAD", "")))
        self._at_start = {
            name: path
            for path in filter(is_file, preloaded)
            for name in self.tables(path).names[SONAME]
        }
        self._from_python = self._search_path(python, [])[1]
        self._at_start.update((name, path) for _, name, path in self.links(python) if path)

    def tables(self, binary: Path) -> Tables:
        if binary not in self._tables:
            self._tables[binary] = Tables(binary)
        return self._tables[binary]

    def links(self, root: Path) -> list[tuple[Path, str, Path | None]]:
        """Who needs what, and the file that serves, breadth first as the loader goes."""
        loaded: dict[str, Path | None] = dict(self._at_start)
        links, visited = [], {root}
        queue = deque([(root, self._from_python)])
        while queue:
            requester, inherited = queue.popleft()
            folders, handed_down = self._search_path(requester, inherited)
            for name in self.tables(requester).names[NEEDED]:
                if name not in loaded:
                    loaded[name] = self.find(_expand(name, requester), folders)
                provider = loaded[name]
                links.append((requester, name, provider))
                if provider and provider not in visited:
                    visited.add(provider)
                    queue.append((provider, handed_down))
        return links

    def find(self, name: str, folders: list[Path]) -> Path | None:
        candidates = [
            *(folder / name for folder in folders),
            *(p for p in self.cached if p.name == name and "glibc-hwcaps" not in p.parts),
            *(folder / name for folder in self._defaults),
        ]
        # The loader passes over another processor's library, but stops at a damaged one.
        usable = (p for p in filter(is_file, candidates) if not self._is_foreign(p))
        return next(usable, None)

    def _is_foreign(self, path: Path) -> bool:
        tables = self.tables(path)
        return tables.is_32_bit or tables.machine not in (0, self._machine)

    def _search_path(self, binary: Path, inherited: list[Path]) -> tuple[list[Path], list[Path]]:
        """The folders that a binary searches first, and those that its dependencies inherit."""
        names = self.tables(binary).names
        own = _folders(_expand(":".join(names[RUNPATH] or names[RPATH]), binary))
        if not self._is_glibc:
            return self.library_path + own + inherited, own + inherited
        if names[RUNPATH]:
            return self.library_path + own, inherited
        return own + inherited + self.library_path, own + inherited


def _expand(text: str, binary: Path) -> str:
    return _ORIGIN.sub(lambda _: str(binary.parent), text)


def _folders(search_path: str) -> list[Path]:
    return [real(Path(folder)) for folder in search_path.split(":") if folder]
