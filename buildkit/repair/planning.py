"""Deciding what changes in each binary."""

from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from buildkit.audit.dependencies import GPU_DRIVER, LIBPYTHON
from buildkit.audit.rules.layout import wants_executable_stack
from buildkit.audit.rules.libraries import bundled_copy, origin_entry, sibling_copy, unmet_links
from buildkit.audit.subject import Subject
from buildkit.binary import Binary
from buildkit.binary.loader import ORIGIN, Link, search_entries
from buildkit.binary.wheel import SITE_PACKAGES
from buildkit.repair.bundling import Bundler
from buildkit.repair.editing import Edit, may_execute_its_stack

_ALPINE_ARCHES = {"armv7l": "armv7", "i686": "x86"}


def plan_edits(
    subject: Subject, tree: Path, bundler: Bundler, fixed_folders: Sequence[str]
) -> dict[Binary, Edit]:
    """Bundle what is lacking, and return the edits. The audit afterwards reports what is left."""
    edits: dict[Binary, Edit] = defaultdict(Edit)
    reach: dict[Binary, list[str]] = defaultdict(list)
    pending = deque(unmet_links(subject))
    while pending:
        link = pending.popleft()
        requester = link.requester
        if LIBPYTHON.fullmatch(link.name) and requester.elf.is_extension_module:
            edits[requester].removed.add(link.name)  # the interpreter has those symbols
            continue
        in_sibling = sibling_copy(subject, link)
        library = bundled_copy(subject, link) or (in_sibling[1] if in_sibling else None)
        if (
            not library
            and not LIBPYTHON.fullmatch(link.name)
            and not GPU_DRIVER.fullmatch(link.name)
        ):
            library = bundler.bundle(link.name, requester)
            if library and not edits[library].soname:
                edits[library].soname = library.name
                pending.extend(_needs_of_copy(subject, library))
        if library and _in_site_packages(library) == _in_site_packages(requester):
            reach[requester].append(origin_entry(requester.folder, library.folder))
            if library.name != link.name:
                edits[requester].renamed[link.name] = library.name

    for binary in (*subject.native, *bundler.origins):
        # A copy's own $ORIGIN entries described the place that it came from.
        own = [] if binary in bundler.origins else search_entries(binary)
        wanted = [*filter(ORIGIN.match, own), *reach[binary], *fixed_folders]
        _set_search_path(edits[binary], binary, list(dict.fromkeys(wanted)))
        _fit_to_target(edits[binary], binary, subject, tree / binary.path)
    return {binary: edit for binary, edit in edits.items() if edit != Edit()}


def _needs_of_copy(subject: Subject, library: Binary) -> list[Link]:
    links = (Link(library, name, None, ()) for name in library.elf.needed)
    return [
        link
        for link in links
        if not subject.target.has_library(link.name) and not subject.comes_from_elsewhere(link)
    ]


def _in_site_packages(binary: Binary) -> bool:
    return binary.location.startswith(f"{SITE_PACKAGES}/")


def _set_search_path(edit: Edit, binary: Binary, wanted: list[str]) -> None:
    elf = binary.elf
    if not elf.is_static and wanted != [*elf.rpath, *elf.runpath]:
        edit.search_path = wanted
        # Keep the kind where an entry survives: changing it would change what else is found.
        edit.inheritable = not any(map(ORIGIN.match, elf.runpath))


def _fit_to_target(edit: Edit, binary: Binary, subject: Subject, file: Path) -> None:
    elf, target = binary.elf, subject.target
    if elf.kind == "program" and elf.interpreter not in (None, target.interpreter):
        edit.interpreter = target.interpreter
    if elf.kind == "library" and wants_executable_stack(elf):
        edit.clear_stack = not may_execute_its_stack(file, elf)
    if target.libc == "musl" and "libc.so" in elf.needed:
        # musl answers to either name, but other tools know only Alpine's.
        edit.renamed["libc.so"] = f"libc.musl-{_ALPINE_ARCHES.get(elf.machine, elf.machine)}.so.1"
