"""Which file this machine's loader would take for each library that a binary needs."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildkit.doctor.agent.disk import Disk, is_file, real
from buildkit.doctor.agent.tables import NEEDED, RPATH, RUNPATH, SONAME, Tables

if TYPE_CHECKING:
    Link = tuple[Path, str, Path | None]

_ORIGIN = re.compile(r"\$(?:ORIGIN\b|\{ORIGIN\})")
_MUSL_FOLDERS = "/lib:/usr/local/lib:/usr/lib"


class Linker:
    def __init__(self, disk: Disk, is_glibc: bool) -> None:
        self._disk = disk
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
        self._preloaded = self.by_soname(filter(is_file, preloaded))
        self._at_start = dict(self._preloaded)
        self._from_python = self._search_path(python, [])[1]
        self._at_start.update((name, path) for _, name, path in self.links(python) if path)

    def tables(self, binary: Path) -> Tables:
        if binary not in self._tables:
            self._tables[binary] = Tables(binary)
        return self._tables[binary]

    def by_soname(self, libraries: Iterable[Path]) -> dict[str, Path]:
        """Where several have one soname, their order is unknown, so none is given."""
        named = [(name, path) for path in libraries for name in self.tables(path).names[SONAME]]
        counts = Counter(name for name, _ in named)
        return {name: path for name, path in named if counts[name] == 1}

    def links(self, root: Path, imported: dict[str, Path] | None = None) -> list[Link]:
        """Who needs what, and the file that serves, breadth first as the loader goes.

        `imported` are the libraries that an import has really loaded, which overrule any search.
        """
        loaded: dict[str, Path | None] = dict(self._at_start)
        links, visited = [], {root}
        queue = deque([(root, self._from_python)])
        while queue:
            requester, inherited = queue.popleft()
            folders, handed_down = self._search_path(requester, inherited)
            for name in self.tables(requester).names[NEEDED]:
                if name not in loaded:
                    found = self.find(_expand(name, requester), folders)
                    seen = (imported or {}).get(name)
                    loaded[name] = found if not seen or (found and real(found) == seen) else seen
                provider = loaded[name]
                links.append((requester, name, provider))
                if provider and provider not in visited:
                    visited.add(provider)
                    queue.append((provider, handed_down))
        return links

    def shadows(
        self, links: Iterable[Link], brought: Iterable[Path], imported: dict[str, Path]
    ) -> list[dict[str, Any]]:
        """Where another file serves than the one on the rpath, or among those `brought`."""
        by_name = {path.name: path for path in brought}
        shadows: dict[tuple[Path, Path], dict[str, Any]] = {}
        for requester, name, winner in dict.fromkeys(links):
            nearby = (folder / name for folder in self._own_folders(requester))
            own = next(filter(is_file, nearby), by_name.get(name))
            if not (own and winner) or real(own) == real(winner) or self._is_foreign(own):
                continue
            if self._disk.digest(own) != self._disk.digest(winner):
                reason = self._reason(name, winner, imported)
                shadow = {"own": own, "winner": winner, "reason": reason, "users": []}
                shadows.setdefault((own, winner), shadow)["users"].append(requester)
        return list(shadows.values())

    def _reason(self, name: str, winner: Path, imported: dict[str, Path]) -> str:
        if name in self._preloaded:
            return "LD_PRELOAD"
        if any(real(folder / name) == real(winner) for folder in self.library_path):
            return "LD_LIBRARY_PATH"
        if name in self._at_start:
            return "python"
        system = self.find(name, [])
        is_systems = system is not None and real(system) == real(winner)
        return "system" if is_systems and name not in imported else "import"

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
        own = self._own_folders(binary)
        if not self._is_glibc:
            return self.library_path + own + inherited, own + inherited
        if self.tables(binary).names[RUNPATH]:
            return self.library_path + own, inherited
        return own + inherited + self.library_path, own + inherited

    def _own_folders(self, binary: Path) -> list[Path]:
        names = self.tables(binary).names
        return _folders(_expand(":".join(names[RUNPATH] or names[RPATH]), binary))


def _expand(text: str, binary: Path) -> str:
    return _ORIGIN.sub(lambda _: str(binary.parent), text)


def _folders(search_path: str) -> list[Path]:
    return [real(Path(folder)) for folder in search_path.split(":") if folder]
