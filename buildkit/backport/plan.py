"""Work out what a backport would change in each binary, or why there can be none.

It needs only the audit's facts: no file is read, and nothing is downloaded.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from buildkit.audit.findings import Finding, finding, listing
from buildkit.audit.rules.versions import (
    SEPARATE_RELOCATIONS,
    has_version,
    tagged_glibc,
    unversioned_cxx_imports,
)
from buildkit.audit.selection import without_unused
from buildkit.audit.subject import Subject
from buildkit.audit.system_libraries import LIBSTDCXX, cxx_runtime_has, glibc_additions
from buildkit.audit.target import Target
from buildkit.backport.elf import ARCHES, Import, Rewrite
from buildkit.backport.symbols import OLDEST_GLIBC, PREFIX, find_substitute, is_faulty
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.facts import ElfFacts, VersionNeed
from buildkit.binary.symbols import demangle
from buildkit.core.versions import dotted, newest_version, version_key

BACKPORTED_RULES = ("glibc-too-new", "runtime-too-new")
"""The rules of the audit whose errors a backport can remove."""

_LIBC, _LIBPTHREAD = "libc.so.6", "libpthread.so.0"
_THREADS_IN_LIBC = (2, 34)
_NEW_LOADER = (2, 36)  # the first that knows DT_RELR, and that ignores the addends of -z mark-plt
_RELR_MARK = "GLIBC_ABI_DT_RELR"
# A program has its own copy of each variable that it imports, which a library no longer finds once
# it is renamed. That is harmless only if the substitute never changes.
_CONSTANTS = ("__libc_single_threaded",)


@dataclass
class Backport:
    """The changes that make an artifact's binaries fit a target."""

    rewrites: dict[Binary, Rewrite] = field(default_factory=dict)
    """These lack the name and the folder of the two libraries below, which the caller places."""
    uses_replacements: set[Binary] = field(default_factory=set)
    uses_cxx_runtime: set[Binary] = field(default_factory=set)
    refusals: list[Finding] = field(default_factory=list)


def plan_for(artifact: Artifact, target: Target, provided: Collection[str] = ()) -> Backport:
    """Return the backport of a wheel or a folder."""
    binaries = without_unused(artifact.binaries, target)
    return plan_backport(Subject(artifact, target, binaries, frozenset(provided)))


def plan_backport(subject: Subject) -> Backport:
    """Return the subject's backport. It is empty if none is needed, or the target can have none."""
    plan, target = Backport(), subject.target
    is_supported = target.libc == "glibc" and target.arch in ARCHES
    if not is_supported or target.version < version_key(OLDEST_GLIBC):
        return plan
    bundled = {(link.requester, link.name) for link in subject.links if link.provider}
    bundled.update((binary, LIBSTDCXX) for binary in subject.on_cxx_runtime)
    of_system = {
        binary: [
            need
            for need in binary.elf.version_needs
            if target.has_library(need.library)
            and need.library not in subject.provided
            and (binary, need.library) not in bundled
        ]
        for binary in subject.native
        # The replacements of an earlier backport must go on calling the real functions.
        if not (binary.elf.is_static or binary.name.startswith(f"lib{PREFIX.rstrip('_')}-"))
    }
    unversioned = {each.file for each in unversioned_cxx_imports(subject)}
    plan.uses_cxx_runtime = {binary for binary in of_system if binary.path in unversioned}
    needs = (need for each in of_system.values() for need in each if not need.weak)
    if (
        unversioned
        or tagged_glibc(subject.artifact) > target.version
        or any(not has_version(target, need.version) for need in needs)
        or any(_has_unknown_relocations(binary.elf, target) for binary in of_system)
    ):
        for binary, its_needs in of_system.items():
            _plan_binary(plan, subject, binary, its_needs)
    if plan.uses_cxx_runtime:  # the first to ask for libstdc++ decides for the whole process
        askers = (each for each in of_system if LIBSTDCXX in each.elf.needed)
        plan.uses_cxx_runtime.update(each for each in askers if (each, LIBSTDCXX) not in bundled)
    for binary in filter(plan.uses_cxx_runtime.__contains__, of_system):
        plan.rewrites.setdefault(binary, Rewrite(list(binary.elf.needed)))
    for binary, rewrite in plan.rewrites.items():
        _add_system_libraries(rewrite, binary.elf, target)
    return plan


def describe(elf: ElfFacts, rewrite: Rewrite) -> str:
    """Return, in one line, what a rewrite does to a binary."""
    parts = []
    if rewrite.imports:
        old = listing(f"{name}@{version}" for name, version in rewrite.imports)
        parts.append(f"does without {old}")
    if added := [name for name in rewrite.needed if name not in elf.needed]:
        parts.append(f"needs {listing(added)}")
    if rewrite.search_path is not None:
        parts.append(f"rpath is {':'.join(rewrite.search_path)}")
    if rewrite.join_relocations:
        parts.append("DT_RELR is unpacked" if elf.packed_relocations else "relocations are joined")
    dropped = listing({version for _, version in rewrite.dropped_versions})
    return f"backported: {'; '.join(parts or [f'drops {dropped}'])}"


def _has_unknown_relocations(elf: ElfFacts, target: Target) -> bool:
    """Whether the target's loader would misread the binary's relocations, and crash."""
    is_packed = elf.packed_relocations and target.is_older_than(_NEW_LOADER)
    return is_packed or (elf.relocations_apart and target.is_older_than(SEPARATE_RELOCATIONS))


def _plan_binary(
    plan: Backport, subject: Subject, binary: Binary, needs: list[VersionNeed]
) -> None:
    elf, target = binary.elf, subject.target
    rewrite = Rewrite(list(elf.needed), join_relocations=_has_unknown_relocations(elf, target))
    unknown = ["-z mark-plt"] if elf.marks_plt and target.is_older_than(_NEW_LOADER) else []
    for need in needs:
        is_lacking = not has_version(target, need.version)
        if is_lacking and need.library == LIBSTDCXX:
            plan.uses_cxx_runtime.add(binary)
            unknown += [] if cxx_runtime_has(need.version) else [need.version]
            continue
        if is_lacking:
            rewrite.dropped_versions.add((need.library, need.version))
            if need.version.startswith("GLIBC_ABI_") and need.version != _RELR_MARK:
                unknown.append(need.version)
        for symbol, substitute in _substitutes(elf, need, target, is_lacking):
            if not substitute:
                unknown.append(f"{symbol}@{need.version}")
                continue
            rewrite.imports[symbol, need.version] = substitute
            if substitute.name != symbol and not substitute.library:
                plan.uses_replacements.add(binary)
    if unknown:
        names, rule = demangle(listing(unknown, len(unknown))), "glibc-too-new"
        message = f"uses {names}, for which no equivalent on {target.name} is known"
        plan.refusals.append(finding(rule, binary.path, message, subject.rebuild))
    if rewrite != Rewrite(list(elf.needed)):
        plan.rewrites[binary] = rewrite


def _substitutes(
    elf: ElfFacts, need: VersionNeed, target: Target, is_lacking: bool
) -> Iterator[tuple[str, Import | None]]:
    """Yield each symbol of this version that must go, with what is known to do the same."""
    glibc = dotted(target.version)
    built_for = newest_version("GLIBC", (each.version for each in elf.version_needs)) or glibc
    for symbol in need.symbols:
        if not (is_lacking or is_faulty(glibc, symbol, need.version, built_for)):
            continue
        if found := find_substitute(target.arch, glibc, symbol, need.version):
            new = Import(found.name, found.library or "", found.version or "")
            is_copied = symbol in elf.exports and symbol not in _CONSTANTS
            yield symbol, None if is_copied and new.name != symbol else new
        else:
            # A weak reference may stay unresolved, but must not get an older namesake.
            is_weak = symbol in elf.imports and symbol not in elf.required_imports
            is_absent = target.is_older_than(glibc_additions().get(symbol, ()))
            yield symbol, Import(symbol) if is_weak and is_absent else None


def _add_system_libraries(rewrite: Rewrite, elf: ElfFacts, target: Target) -> None:
    """List the libraries that have the substitutes, such as libdl, as needed."""
    wanted = {each.library for each in rewrite.imports.values() if each.library}
    if elf.kind == "program" and target.is_older_than(_THREADS_IN_LIBC):
        wanted.add(_LIBPTHREAD)  # without it, libc's locks do nothing and std::thread fails
    # They go before libc, as a linker puts them, since libc has stubs of some of their functions.
    place = elf.needed.index(_LIBC) if _LIBC in elf.needed else len(elf.needed)
    rewrite.needed[place:place] = sorted(wanted.difference(elf.needed), reverse=True)
