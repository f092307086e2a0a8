"""Repair the binaries of a wheel or a jar: bundle what they lack, and edit them with patchelf.

One planner handles both kinds of archive. A `Placement` has the rules in which they differ, above
all where a bundled copy goes. What cannot be repaired is left for the audit that follows to report.
"""

import os
import posixpath
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from buildkit.audit.rules.libraries import bundled_copy, origin_entry, sibling_copy, unmet_links
from buildkit.audit.rules.machine import wants_executable_stack
from buildkit.audit.rules.versions import has_version
from buildkit.audit.subject import Subject
from buildkit.audit.target import COMPILER_RUNTIME, GLIBC_OWN_NAME, LIBPYTHON, Target
from buildkit.backport.elf import ARCHES, Rewrite, rewrite_elf
from buildkit.binary.artifact import Binary
from buildkit.binary.elf import read_elf
from buildkit.binary.elf_layout import DamagedElfError
from buildkit.binary.facts import ElfFacts
from buildkit.binary.loader import ORIGIN, Link, closure, search_entries
from buildkit.binary.zips import CHUNK_BYTES, file_reader
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError
from buildkit.core.process import find_patchelf
from buildkit.cuda.releases import GPU_DRIVER
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import choose_compilers, get_compilers

# What GCC writes onto the stack to call a nested function: the one real need to execute it.
_TRAMPOLINES = {
    "x86_64": re.compile(rb"\x49\xba.{0,96}?\x49\xff\xe3\x90", re.DOTALL),
    "aarch64": re.compile(rb"\x20\x02\x1f\xd6(\x9f\x3f\x03\xd5|\x00{4})"),
}
_TRAMPOLINE_BYTES = 128

NAME_ITS_FOLDER = "name the folder that has it with -L, or pass --provided if the target does"
"""The fix for a library that was not found."""
_LARGEST_FOR_PATCHELF = 128 << 20
_ZLIB = "libz.so.1"  # the libgfortran in NumPy's and SciPy's wheels needs it


@dataclass
class Edit:
    """What is to change in one file. Whatever is unset stays."""

    soname: str | None = None
    interpreter: str | None = None
    renamed: dict[str, str] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    search_path: list[str] | None = None
    inheritable: bool = True
    """Write DT_RPATH, which dependencies inherit and LD_LIBRARY_PATH cannot override."""
    clear_stack: bool = False

    def as_rewrite(self, elf: ElfFacts) -> Rewrite:
        """Return the same edit for `rewrite_elf`, which cannot change an interpreter."""
        return Rewrite(
            [self.renamed.get(name, name) for name in elf.needed if name not in self.removed],
            renamed=self.renamed,
            soname=self.soname,
            search_path=self.search_path,
            inheritable=self.inheritable,
            clear_stack=self.clear_stack,
        )

    def describe(self) -> list[str]:
        """Return a phrase for each change that the user should know of."""
        changes = [f"needs {new} in place of {old}" for old, new in self.renamed.items()]
        changes += [f"no longer needs {name}" for name in sorted(self.removed)]
        if self.search_path is not None:
            changes.append(f"rpath is {':'.join(self.search_path) or 'removed'}")
        if self.interpreter:
            changes.append(f"interpreter is {self.interpreter}")
        if self.clear_stack:
            changes.append("stack is no longer executable")
        return changes


@dataclass(frozen=True)
class Change:
    """One thing that a repair did to one file of the archive."""

    kind: Literal[
        "bundled", "patched", "backported", "requirement", "mode", "tag", "record", "signature"
    ]
    file: str
    text: str
    origin: Path | None = None
    """Where a bundled library was copied from."""

    def __str__(self) -> str:
        return f"{self.file}: {self.text}"


class Placement(Protocol):
    """The rules of one kind of archive for the libraries in it."""

    fixed_rpath: Sequence[str]
    """The entries with which every rpath ends."""

    def may_bundle(self, link: Link) -> bool:
        """Whether a copy of the needed library would be of use in the archive."""

    def place(self, link: Link, origin: Path, elf: ElfFacts) -> Binary:
        """Return the library at `origin` as it will lie in the archive."""

    def can_reach(self, link: Link, library: Binary) -> bool:
        """Whether an $ORIGIN entry will lead from the requester to this library when it runs."""

    def adapt(self, binary: Binary, edit: Edit) -> None:
        """Add to a binary's edit what only this kind of archive needs."""

    def file(self, member: str) -> Path:
        """Return the file on disk to edit or to write, for a member of the archive."""


def repair_binaries(
    subject: Subject, placement: Placement, finder: "LibraryFinder", *, save_memory: bool = True
) -> list[Change]:
    """Bundle the libraries that the subject lacks, and edit its binaries so that they find them.

    patchelf holds a file in memory twice, so with `save_memory` it gets no large one.
    """
    planner = _Planner(subject, placement, finder)
    edits = planner.plan()
    changes = []
    for copy, origin in planner.origins.items():
        shutil.copyfile(origin, placement.file(copy.path))
        changes.append(Change("bundled", copy.path, f"bundled from {origin}", origin))
    for binary, edit in edits.items():
        file = placement.file(binary.path)
        is_large = save_memory and file.stat().st_size > _LARGEST_FOR_PATCHELF
        if is_large and binary.elf.machine in ARCHES and not edit.interpreter:
            rewrite_elf(file, edit.as_rewrite(binary.elf))
        else:
            _run_patchelf(edit, file, binary.path)
        changes += [Change("patched", binary.path, text) for text in edit.describe()]
    return changes


def bundled_origins(changes: Sequence[Change]) -> dict[str, Path]:
    """Return where each bundled library came from, by its path in the archive."""
    return {change.file: change.origin for change in changes if change.origin}


class _Planner:
    def __init__(self, subject: Subject, placement: Placement, finder: "LibraryFinder") -> None:
        self._subject, self._placement, self._finder = subject, placement, finder
        self._unmet = {(link.requester, link.name): link for link in unmet_links(subject)}
        self._edits: dict[Binary, Edit] = defaultdict(Edit)
        self._new_entries: dict[Binary, list[str]] = defaultdict(list)
        self._copies: dict[str, Binary] = {}
        """By location."""
        self.origins: dict[Binary, Path] = {}
        """The file from which each of those is to be copied."""

    def plan(self) -> dict[Binary, Edit]:
        """Choose the libraries to bundle, and return the edit of each binary that must change."""
        closure((requester for requester, _ in self._unmet), self._provide)
        for binary in (*self._subject.native, *self.origins):
            edit = self._edits[binary]
            self._set_search_path(binary, edit)
            if binary.elf.kind == "library" and wants_executable_stack(binary.elf):
                file = self.origins.get(binary) or self._placement.file(binary.path)
                edit.clear_stack = not _may_execute_its_stack(file, binary.elf)
            self._placement.adapt(binary, edit)
        return {binary: edit for binary, edit in self._edits.items() if edit != Edit()}

    def _provide(self, name: str, requester: Binary) -> Binary | None:
        """Meet one need if it is unmet. Return the library if it is a copy, with its own needs."""
        if not (link := self._unmet_link(name, requester)):
            return None
        is_extension = self._subject.artifact.wheel and requester.elf.is_extension_module
        if is_extension and LIBPYTHON.fullmatch(name):
            self._edits[requester].removed.add(name)  # the interpreter has those symbols
            return None
        if LIBPYTHON.fullmatch(name) and ".data/scripts/" in requester.path:
            self._new_entries[requester].append("$ORIGIN/../lib")  # where its Python may have it
        library = self._present(link) or self._bundle(link)
        if library and self._placement.can_reach(link, library):
            self._new_entries[requester].append(origin_entry(requester.folder, library.folder))
            if library.name != name:
                self._edits[requester].renamed[name] = library.name
        return library if library in self.origins else None

    def _unmet_link(self, name: str, requester: Binary) -> Link | None:
        if requester not in self.origins:
            return self._unmet.get((requester, name))
        subject, link = self._subject, Link(requester, name, None, ())
        is_met = subject.target.has_library(name) or subject.comes_from_elsewhere(link)
        return None if is_met else link

    def _present(self, link: Link) -> Binary | None:
        """Return the needed library if the archive has it, or a wheel that it requires does."""
        subject = self._subject
        location = posixpath.normpath(f"{link.requester.folder}/{link.name}")
        beside = self._copies.get(location) or subject.artifact.at(location)
        if beside and beside.elf.kind == "library" and subject.target.fits(beside):
            return beside
        in_sibling = sibling_copy(subject, link)
        return bundled_copy(subject, link) or (in_sibling[0] if in_sibling else None)

    def _bundle(self, link: Link) -> Binary | None:
        """Return a copy of the needed library, or None if none may be made or can be found."""
        if GPU_DRIVER.fullmatch(link.name) or not self._placement.may_bundle(link):
            return None
        if not (found := self._finder.find(link, self.origins.get(link.requester))):
            return None
        origin, elf = found
        copy = self._placement.place(link, origin, elf)
        if copy.location not in self._copies:
            self._copies[copy.location], self.origins[copy] = copy, origin
            if copy.name != link.name:
                self._edits[copy].soname = copy.name
        return self._copies[copy.location]

    def _set_search_path(self, binary: Binary, edit: Edit) -> None:
        """Keep the binary's $ORIGIN entries, drop the build machine's, and add the new ones."""
        elf = binary.elf
        # A copy's own $ORIGIN entries described the place that it came from.
        kept = [] if binary in self.origins else list(filter(ORIGIN.match, search_entries(binary)))
        new = [entry for entry in self._new_entries[binary] if f"{entry}/" not in kept]
        wanted = list(dict.fromkeys([*kept, *new, *self._placement.fixed_rpath]))
        if not elf.is_static and wanted != [*elf.rpath, *elf.runpath]:
            edit.search_path = wanted
            # Keep the kind where an entry survives: changing it would change what else is found.
            edit.inheritable = not any(map(ORIGIN.match, elf.runpath))


@dataclass(frozen=True)
class LibraryFinder:
    """Finds the libraries to bundle, on this machine.

    It searches `library_dirs`, and then the requester's absolute rpaths. With a `context` and a
    `profile`, zlib and a compiler's runtimes come from the toolchain if no other copy fits.
    """

    target: Target
    library_dirs: Sequence[Path]
    context: Context | None = None
    profile: Profile | None = None

    def find(self, link: Link, requester_origin: Path | None) -> tuple[Path, ElfFacts] | None:
        """Return the first copy that can load on the target, or else the first of all.

        `requester_origin` is where the requester was copied from, if it is bundled itself.
        """
        if GLIBC_OWN_NAME.fullmatch(posixpath.basename(link.name)):
            return None  # a part of libc works only with the rest of that very libc
        too_new = None  # better than none, since the audit then says what is wrong with it
        for file in self._candidates(link, requester_origin):
            # A file may be a linker script, or be for another processor.
            with suppress(DamagedElfError, OSError):
                if not file.is_file():
                    continue
                elf = read_elf(file)
                if elf.kind == "library" and self.target.fits(Binary(link.name, link.name, elf)):
                    if self._is_old_enough(elf):
                        return file, elf
                    too_new = too_new or (file, elf)
        return too_new

    def _is_old_enough(self, elf: ElfFacts) -> bool:
        needs = (need for need in elf.version_needs if self.target.has_library(need.library))
        return all(need.weak or has_version(self.target, need.version) for need in needs)

    def _candidates(self, link: Link, requester_origin: Path | None) -> Iterator[Path]:
        name = posixpath.basename(link.name)
        yield from (folder / name for folder in self.library_dirs)
        if link.name.startswith("/"):
            yield Path(link.name)
        for entry in search_entries(link.requester):
            if requester_origin and (match := ORIGIN.match(entry)):
                entry = f"{requester_origin.absolute().parent}{entry[match.end() :]}"
            if entry.startswith("/"):
                yield Path(entry, name)
        if COMPILER_RUNTIME.fullmatch(link.name) or link.name == _ZLIB:
            yield from (folder / name for folder in self._toolchain_folders())

    def _toolchain_folders(self) -> list[Path]:
        """Return where the profile's compilers keep their runtimes and zlib. This may download."""
        # The toolchain for musl has LLVM's runtimes, which cannot stand in for those of GCC.
        if not (self.context and self.profile and self.profile.libc.kind == "glibc"):
            return []
        compilers = get_compilers(self.context, choose_compilers(self.profile))
        with_zlib = [compilers.prefix / "lib"] if compilers.prefix else []
        return [*compilers.runtime_folders(), *with_zlib]


def host_library_dirs() -> list[Path]:
    """Return LD_LIBRARY_PATH, then this machine's usual folders for each architecture in it."""
    chosen = [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    roots = [Path(root, lib) for root in ("/usr/local", "/usr", "/") for lib in ("lib64", "lib")]
    return chosen + [each for root in roots for each in (*sorted(root.glob("*-linux-*")), root)]


def _run_patchelf(edit: Edit, file: Path, label: str) -> None:
    """Apply the edit to `file`, which errors call `label`."""
    # One kind of change to a call: patchelf drops or garbles some combinations.
    steps: list[list[str]] = []
    if edit.removed:
        steps.append([part for name in sorted(edit.removed) for part in ("--remove-needed", name)])
    if edit.renamed:
        steps.append(
            [part for pair in edit.renamed.items() for part in ("--replace-needed", *pair)]
        )
    if edit.soname:
        steps.append(["--set-soname", edit.soname])
    if edit.interpreter:
        steps.append(["--set-interpreter", edit.interpreter])
    if edit.search_path is not None:
        steps.append(["--remove-rpath"])
    if edit.search_path:
        kind = ["--force-rpath"] if edit.inheritable else []
        steps.append([*kind, "--set-rpath", ":".join(edit.search_path)])
    if edit.clear_stack:
        steps.append(["--clear-execstack"])
    for step in steps:
        # patchelf reads an argument that starts with @ from the file of that name.
        if any(argument.startswith("@") for argument in step):
            raise CheckFailedError(f"{label} names a library that starts with '@'.", "Relink it.")
        result = process.run([find_patchelf(), *step, file])
        if not result.ok:
            raise CheckFailedError(
                f"patchelf cannot edit {label}: {result.tail(3)}",
                "Rebuild it with the right rpath and libraries, and keep its section headers.",
            )


def _may_execute_its_stack(file: Path, elf: ElfFacts) -> bool:
    """Whether the file may need an executable stack: it has a trampoline, or we cannot tell."""
    if not (trampoline := _TRAMPOLINES.get(elf.machine)):
        return True
    with file.open("rb") as opened:
        read_at, starts = file_reader(opened), range(0, file.stat().st_size, CHUNK_BYTES)
        return any(trampoline.search(read_at(at, CHUNK_BYTES + _TRAMPOLINE_BYTES)) for at in starts)
