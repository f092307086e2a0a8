"""Follow the libraries that a binary needs (its DT_NEEDED entries).

`closure` collects them by whatever search its caller wants. `load` predicts what the dynamic loader
of glibc or musl will do, among the files of the inputs.
"""

import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from buildkit.binary.artifact import Binary
from buildkit.binary.elf import read_elf_tables

ORIGIN = re.compile(r"\$(?:ORIGIN(?!\w)|\{ORIGIN\})")
# musl answers to all of these names itself, and opens no file.
MUSL_OWN_NAME = re.compile(r"lib(?:c|pthread|rt|m|dl|util|xnet)\..*|ld-musl-.*")

Opener = Callable[[str], Binary | None]
"""Returns the binary at a location, if there is one."""
File = TypeVar("File", Path, Binary)


def closure(
    roots: Iterable[File],
    find: Callable[[str, File], File | None],
    skip: Callable[[str], object] = lambda _: False,
) -> list[File]:
    """Return `roots` and the libraries that they need, directly or not, breadth first.

    `find(name, requester)` returns the library for one DT_NEEDED entry, or None to leave it out.
    It is called for every entry of every file, except for the names that `skip` accepts.
    """
    members = dict.fromkeys(roots)
    queue = deque(members)
    while queue:
        requester = queue.popleft()
        facts = requester.elf if isinstance(requester, Binary) else read_elf_tables(requester)
        for name in facts.needed:
            library = None if skip(name) else find(name, requester)
            if library and library not in members:
                members[library] = None
                queue.append(library)
    return list(members)


def find_library(name: str, folders: Iterable[Path]) -> Path | None:
    """Return the file of this soname in the first of `folders` that has it."""
    files = (folder / name for folder in folders if "/" not in name)
    return next(filter(Path.is_file, files), None)


def with_dependencies(sonames: Iterable[str], folders: Sequence[Path]) -> dict[str, Path]:
    """Return, by name, those of `sonames` that are in `folders`, and all there that they need."""
    roots = filter(None, (find_library(name, folders) for name in sonames))
    found = closure(roots, lambda name, _: find_library(name, folders))
    return {file.name: file for file in found}


@dataclass(frozen=True)
class Link:
    """One DT_NEEDED entry. With no `provider`, it is left to the target's own libraries."""

    requester: Binary
    name: str
    provider: Binary | None
    searched: tuple[str, ...]


@dataclass(frozen=True)
class Load:
    """The binaries that opening or starting `root` brings into a process, in order."""

    root: Binary
    members: tuple[Binary, ...]
    links: tuple[Link, ...]


def load(root: Binary, at: Opener, *, musl: bool) -> Load:
    """Return what the loader of glibc or musl loads with `root`, by its rules for rpaths."""
    # Of the names that a file goes by, musl remembers only the one that it searched for.
    loaded: dict[str, Binary | None] = (
        {root.elf.soname: root} if root.elf.soname and not musl else {}
    )
    members = {root: None}
    links = []
    queue: deque[tuple[Binary, tuple[str, ...]]] = deque([(root, ())])
    while queue:
        requester, inherited = queue.popleft()
        searched, handed_down = _search_path(requester, inherited, musl)
        for name in requester.elf.needed:
            if name not in loaded or "/" in name:
                candidates = map(at, _candidates(requester, name, searched, musl))
                loaded[name] = next(
                    (c for c in candidates if c and c.elf.machine == root.elf.machine), None
                )
            provider = loaded[name]
            links.append(Link(requester, name, provider, searched))
            if provider and provider not in members:
                members[provider] = None
                queue.append((provider, handed_down))
                if provider.elf.soname and not musl:
                    loaded.setdefault(provider.elf.soname, provider)
    return Load(root, tuple(members), tuple(links))


def load_all(binaries: Sequence[Binary], at: Opener, *, musl: bool) -> list[Load]:
    """Return a load for each entry point. A library that others need appears only in theirs."""
    needed = {posixpath.basename(name) for binary in binaries for name in binary.elf.needed}

    def is_entry_point(binary: Binary) -> bool:
        elf = binary.elf
        unneeded = needed.isdisjoint({binary.name, elf.soname})
        return unneeded or elf.kind == "program" or elf.is_extension_module

    loads = [load(binary, at, musl=musl) for binary in binaries if is_entry_point(binary)]
    reached = {member for each in loads for member in each.members}
    # Wheels cannot hold links, so libx.so and libx.so.1.2 are often unused copies of libx.so.1.
    copies = {(member.elf.soname, member.elf.segments) for member in reached if member.elf.soname}
    for binary in binaries:
        if binary not in reached and (binary.elf.soname, binary.elf.segments) not in copies:
            loads.append(load(binary, at, musl=musl))
            reached.update(loads[-1].members)
    return loads


def search_entries(binary: Binary) -> tuple[str, ...]:
    """Return the rpath entries that count: DT_RUNPATH replaces DT_RPATH."""
    return binary.elf.runpath if binary.elf.has_runpath else binary.elf.rpath


def from_origin(binary: Binary, entry: str) -> str | None:
    """Return the location that an rpath entry means, or None unless it starts with $ORIGIN."""
    match = ORIGIN.match(entry)
    return posixpath.normpath(binary.folder + entry[match.end() :]) if match else None


def _search_path(
    binary: Binary, inherited: tuple[str, ...], musl: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the folders that a binary searches, and those that its dependencies inherit."""
    entries = search_entries(binary)
    if musl and any("$" in ORIGIN.sub("", entry) for entry in entries):
        entries = ()  # one variable that musl does not know voids the whole path
    own = tuple(folder for entry in entries if (folder := from_origin(binary, entry)))
    if binary.elf.has_runpath and not musl:
        return own, inherited
    both = tuple(dict.fromkeys(own + inherited))
    return both, both


def _candidates(binary: Binary, name: str, folders: Sequence[str], musl: bool) -> Iterator[str]:
    """Yield the locations at which the loader looks for a needed library."""
    if "/" in name:
        if not musl and (location := from_origin(binary, name)):
            yield location
    elif not (musl and MUSL_OWN_NAME.fullmatch(name)):
        yield from (posixpath.normpath(f"{folder}/{name}") for folder in folders)
