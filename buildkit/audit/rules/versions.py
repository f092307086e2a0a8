"""Check imports, with or without a symbol version, against the libraries that will load."""

import re
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial

from buildkit.audit.findings import Finding, finding, listing
from buildkit.audit.subject import Subject
from buildkit.audit.system_libraries import (
    LIBSTDCXX,
    backport_supplies,
    cxx_runtime_has,
    glibc_additions,
    glibc_fixes,
    glibc_hidden,
    libstdcxx_since,
    may_provide_beyond_libc,
)
from buildkit.audit.target import Target
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.facts import VersionNeed
from buildkit.binary.symbols import demangle
from buildkit.core.versions import Numbers, dotted, newest_version, version_key
from buildkit.target.platforms import parse_tag

# Versions that mark a feature of the loader: the first glibc with each, and how to do without.
_LOADER_FEATURES: dict[str, tuple[Numbers, str]] = {
    "GLIBC_ABI_DT_RELR": ((2, 36), "relink with -Wl,-z,nopack-relative-relocs"),
    "GLIBC_ABI_DT_X86_64_PLT": ((2, 43), "relink with -Wl,-z,nomark-plt"),
    "GLIBC_ABI_GNU2_TLS": ((2, 43), "recompile with -mtls-dialect=gnu"),
}
SEPARATE_RELOCATIONS = (2, 23)
"""The first glibc whose loader allows a gap before the PLT's relocations."""
_RELR = "GLIBC_ABI_DT_RELR"
_CXX_NAMESPACES = ("GLIBCXX", "CXXABI", "GCC")
_STD = ("_ZSt", "_ZNSt", "_ZNKSt", "_ZTVNSt", "_ZTINSt")
_IN_EVERY_PROCESS = re.compile(r"libc\.so\.6|ld-linux.*|ld(64)?\.so\.[12]")
_USUALLY_LOADED = re.compile(r"lib(m|dl|pthread|util)\.so\.\d")  # by Python and by Java


def target_versions(subject: Subject) -> Iterator[Finding]:
    """Report symbol versions, such as GLIBC_2.34, that the target's libraries lack."""
    target = subject.target
    if target.libc != "glibc":
        return  # musl's loader ignores versions
    lacking: dict[tuple[Binary, str], list[VersionNeed]] = defaultdict(list)
    for link in subject.links:
        if link.provider or link.name in subject.provided:
            continue
        is_backported = link.name == LIBSTDCXX and link.requester in subject.on_cxx_runtime
        if not (is_backported or target.has_library(link.name)):
            continue
        has = cxx_runtime_has if is_backported else partial(has_version, target)
        for need in _needs(link.requester, link.name):
            namespace, _, number = need.version.partition("_")
            if not has(need.version):
                # One finding covers a namespace's numbered versions; each other stands alone.
                group = namespace if version_key(number) else need.version
                lacking[link.requester, group].append(need)
    for binary in subject.native:  # lld packs relocations without asking for this version
        if binary.elf.packed_relocations and binary.elf.needed and not has_version(target, _RELR):
            lacking[binary, _RELR] = lacking[binary, _RELR] or [VersionNeed("libc.so.6", _RELR, ())]
    everything = ((binary.elf, need) for (binary, _), needs in lacking.items() for need in needs)
    backport = subject.backport if lacking and backport_supplies(everything, target) else None
    for (binary, _), needs in lacking.items():
        yield _advising(backport, _lacking_version(subject, binary, needs))


def separate_relocations(subject: Subject) -> Iterator[Finding]:
    """Report a gap before the PLT's relocations, where the loader takes all for one table."""
    target = subject.target
    if target.libc != "glibc" or not target.is_older_than(SEPARATE_RELOCATIONS):
        return
    backport = subject.backport if backport_supplies((), target) else None
    for binary in subject.native:
        elf = binary.elf  # DT_RELR may be the gap, and has a finding of its own
        if elf.relocations_apart and not (elf.is_static or elf.packed_relocations):
            message = "has .rela.plt apart from .rela.dyn, and so crashes on glibc before 2.23"
            fix = "relink it so that .rela.plt directly follows .rela.dyn"
            yield _advising(backport, finding("glibc-too-new", binary.path, message, fix))


def _advising(backport: str | None, found: Finding) -> Finding:
    """Return the finding with the command that backports its file as the first fix."""
    if not backport or "!/" in found.file:  # a nested jar is repaired by itself
        return found
    return replace(found, fix=f"{backport}  # backports it; or {found.fix}", fallback=found.fix)


def unversioned_imports(subject: Subject) -> Iterator[Finding]:
    """Report imports without a version that only a newer glibc has.

    Linking against a glibc that lacks a function leaves it undefined, with no version.
    """
    target, since = subject.target, glibc_additions()
    if target.libc != "glibc":
        return
    too_new = {name for name, version in since.items() if target.is_older_than(version)}
    for binary in subject.native:
        if names := _left_to_glibc(subject, binary, too_new):
            shown = listing(f"{name} ({dotted(since[name])})" for name in names)
            message = f"uses {shown} from a newer glibc; {target.name} has {dotted(target.version)}"
            fix = "do without it on this target; -Wl,-z,defs shows this when linking"
            if any(name.startswith("__isoc23_") for name in names):  # glibc's headers choose these
                fix = f"{subject.rebuild}, along with any static library that it links"
            yield finding("glibc-too-new", binary.path, message, fix)


def hidden_imports(subject: Subject) -> Iterator[Finding]:
    """Report imports without a version that glibc resolves only with one.

    glibc keeps some functions only for the binaries that were linked while it offered them.
    """
    target, since = subject.target, glibc_hidden()
    if (target.libc, target.arch) != ("glibc", "x86_64"):
        return  # on aarch64 they have glibc's first version, which any reference gets
    gone = {
        n for n, v in since.items() if target.includes_later_libcs or not target.is_older_than(v)
    }
    for binary in subject.native:
        if names := _left_to_glibc(subject, binary, gone):
            first = dotted(min(since[name] for name in names))
            message = f"uses {listing(names)} with no version, which glibc refuses from {first} on"
            is_math = all(name.endswith("_finite") for name in names)
            how = "-fno-finite-math-only" if is_math else f"the headers of glibc {first} or later"
            fix = f"recompile the object or static library that calls it, with {how}"
            yield finding("undefined-symbol", binary.path, message, fix)


def unversioned_cxx_imports(subject: Subject) -> Iterator[Finding]:
    """Report imports without a version that only a newer libstdc++ has."""
    target = subject.target
    has = _newest_number(target, "GLIBCXX")
    if not (has and target.version) or LIBSTDCXX in subject.provided:
        return
    for link in subject.links:
        if link.name != LIBSTDCXX or link.provider or not target.has_library(LIBSTDCXX):
            continue
        if (binary := link.requester) in subject.on_cxx_runtime:
            continue
        standard = (name for name in binary.elf.unversioned_imports if name.startswith(_STD))
        newer = {name: since for name in standard if (since := libstdcxx_since(name) or ()) > has}
        if names := [n for n in newer if not _may_be_elsewhere(subject, binary, n, but=LIBSTDCXX)]:
            needed = dotted(max(newer[name] for name in names))
            message = (
                f"uses {demangle(listing(names, 3))}, from GLIBCXX_{needed} or later; "
                f"{target.name} has {_newest(target, 'GLIBCXX')}"
            )
            fix = f"{subject.rebuild}, along with any static library that it links"
            yield finding("runtime-too-new", binary.path, message, fix)


def stale_needs(subject: Subject) -> Iterator[Finding]:
    """Report versions asked of a library that is not loaded, on which glibc's loader aborts."""
    if subject.target.libc != "glibc":
        return
    for load in subject.loads:
        present = {link.name for link in load.links} | {m.elf.soname for m in load.members}
        for member in load.members:
            for library in member.elf.needs_by_library.keys() - present:
                if _IN_EVERY_PROCESS.fullmatch(library):
                    continue
                message = f"asks {library} for symbol versions, but no longer lists it as needed"
                if load.root.elf.kind == "library" and _USUALLY_LOADED.fullmatch(library):
                    message += "; it loads only if something else has loaded that first"
                    yield finding("stale-version-need", member.path, message, None, "warning")
                else:
                    message += ", so the loader aborts with 'Inconsistency detected'"
                    yield finding("stale-version-need", member.path, message)


def _left_to_glibc(subject: Subject, binary: Binary, names: Set[str]) -> list[str]:
    """Return those of `names` that a binary imports unversioned, and only glibc can have."""
    bare = names & binary.elf.unversioned_imports
    return [name for name in bare if not _may_be_elsewhere(subject, binary, name)]


def _may_be_elsewhere(subject: Subject, binary: Binary, symbol: str, but: str = "") -> bool:
    """Whether a library other than libc, and other than `but`, may define a symbol."""
    loads = [load for load in subject.loads if binary in load.members]
    near = (*subject.native, *(member for load in loads for member in load.members))
    if any(symbol in other.elf.exports for other in near):
        return True
    outside = {link.name for load in loads for link in load.links if not link.provider}
    return may_provide_beyond_libc(outside - {but}, symbol, subject.target)


def bundled_versions(subject: Subject) -> Iterator[Finding]:
    """Report symbol versions that the bundled copy of a library lacks."""
    if subject.target.libc != "glibc":
        return
    for link in subject.links:
        # glibc only warns when the library has no versions at all.
        if not link.provider or not (defined := set(link.provider.elf.versions_defined)):
            continue
        needs = [n for n in _needs(link.requester, link.name) if n.version not in defined]
        if needs:
            namespace = needs[0].version.rpartition("_")[0]
            newest = newest_version(namespace, defined)
            has = f"stops at {namespace}_{newest}" if newest else f"has only {listing(defined)}"
            message = f"needs {_evidence(needs)}; the copy that loads, {link.provider.path}, {has}"
            file, copy = link.requester.path, link.provider.path
            yield finding("bundled-too-old", file, message, library=link.name, provider=copy)


def tagged_glibc(artifact: Artifact) -> Numbers:
    """Return the oldest glibc that a wheel's tags promise, if they promise any."""
    tags = filter(None, map(parse_tag, artifact.wheel.name.platforms if artifact.wheel else ()))
    return min((version for libc, _, version in tags if libc == "glibc"), default=())


def fixes_counted_on(artifact: Artifact, binary: Binary) -> dict[str, Numbers]:
    """Return the release that fixed each function that it calls, up to its wheel's glibc.

    Symbol versions do not show these. A build for an older glibc would have avoided them.
    """
    glibc, fixed = tagged_glibc(artifact), glibc_fixes()
    called = (name for need in binary.elf.version_needs for name in need.symbols if name in fixed)
    return {name: fixed[name] for name in called if fixed[name] <= glibc}


def _needs(binary: Binary, library: str) -> list[VersionNeed]:
    return [need for need in binary.elf.needs_by_library.get(library, ()) if not need.weak]


def has_version(target: Target, version: str) -> bool:
    """Whether the target's own libraries define a symbol version, such as GLIBC_2.34."""
    namespace, _, number = version.partition("_")
    if number == "PRIVATE":
        return False
    if not target.version:
        return True
    if feature := _LOADER_FEATURES.get(version):
        return target.version >= feature[0]
    numbers = version_key(number)
    if numbers and namespace in target.ceilings:
        return numbers <= target.ceilings[namespace]
    if numbers and namespace == "GLIBC" and numbers[:2] <= target.version[:2]:
        return True
    return namespace not in target.policy.versions or number in target.policy.versions[namespace]


def _lacking_version(subject: Subject, binary: Binary, needs: list[VersionNeed]) -> Finding:
    target = subject.target
    version = needs[0].version
    namespace = version.partition("_")[0]
    if version.endswith("_PRIVATE"):
        message = f"needs {_evidence(needs)}, which differs between builds of {needs[0].library}"
        return finding("private-version", binary.path, message)
    message = f"needs {_evidence(needs)}; {target.name} has {_newest(target, namespace)}"
    if feature := _LOADER_FEATURES.get(version):
        message += f", and this came with {dotted(feature[0])}"
        return finding("glibc-too-new", binary.path, message, feature[1])
    fix = subject.rebuild
    if namespace in _CXX_NAMESPACES:
        fix += ", or link with -static-libstdc++ -static-libgcc"
    rule = "glibc-too-new" if namespace == "GLIBC" else "runtime-too-new"
    return finding(rule, binary.path, message, fix)


def _newest(target: Target, namespace: str) -> str:
    if namespace == "GLIBC":
        return dotted(target.version)
    newest = _newest_number(target, namespace)
    return f"{namespace}_{dotted(newest)}" if newest else f"no {namespace} version"


def _newest_number(target: Target, namespace: str) -> Numbers:
    known = map(version_key, target.policy.versions.get(namespace, ()))
    return target.ceilings.get(namespace) or max(known, default=())


def _evidence(needs: list[VersionNeed]) -> str:
    """List the needed versions, newest first, each with the symbols that need it."""
    symbols: dict[str, list[str]] = defaultdict(list)
    for need in sorted(
        needs, key=lambda n: version_key(n.version.rpartition("_")[2]), reverse=True
    ):
        symbols[need.version] += need.symbols
    return ", ".join(f"{v} ({listing(names)})" if names else v for v, names in symbols.items())
