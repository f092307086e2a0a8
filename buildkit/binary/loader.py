"""The library search of glibc and of musl, among the files of the inputs."""

import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from buildkit.binary.artifact import Binary

ORIGIN = re.compile(r"\$(?:ORIGIN(?!\w)|\{ORIGIN\})")
# musl answers to all of these names itself, and opens no file.
MUSL_OWN_NAME = re.compile(r"lib(?:c|pthread|rt|m|dl|util|xnet)\..*|ld-musl-.*")

Opener = Callable[[str], Binary | None]
"""Gives the binary at a location, if there is one."""


@dataclass(frozen=True)
class Link:
    """One DT_NEEDED entry. With no `provider`, it is left to the target's own libraries."""

    requester: Binary
    name: str
    provider: Binary | None
    searched: tuple[str, ...]


@dataclass(frozen=True)
class Load:
    """What opening or starting `root` brings into a process, in order."""

    root: Binary
    members: tuple[Binary, ...]
    links: tuple[Link, ...]


def load(root: Binary, at: Opener, *, musl: bool) -> Load:
    """Follow the needed libraries breadth first, as both loaders do."""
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
    """A load for each entry point. A library that others need is seen only as they load it."""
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
    """The rpath entries that count: DT_RUNPATH replaces DT_RPATH."""
    return binary.elf.runpath if binary.elf.has_runpath else binary.elf.rpath


def from_origin(binary: Binary, entry: str) -> str | None:
    """The location that an entry starting with $ORIGIN stands for."""
    match = ORIGIN.match(entry)
    return posixpath.normpath(binary.folder + entry[match.end() :]) if match else None


def _search_path(
    binary: Binary, inherited: tuple[str, ...], musl: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The folders that a binary searches, and those that its dependencies inherit."""
    entries = search_entries(binary)
    if musl and any("$" in ORIGIN.sub("", entry) for entry in entries):
        entries = ()  # one variable that musl does not know voids the whole path
    own = tuple(folder for entry in entries if (folder := from_origin(binary, entry)))
    if binary.elf.has_runpath and not musl:
        return own, inherited
    both = tuple(dict.fromkeys(own + inherited))
    return both, both


def _candidates(binary: Binary, name: str, folders: Sequence[str], musl: bool) -> Iterator[str]:
    if "/" in name:
        if not musl and (location := from_origin(binary, name)):
            yield location
    elif not (musl and MUSL_OWN_NAME.fullmatch(name)):
        yield from (posixpath.normpath(f"{folder}/{name}") for folder in folders)
