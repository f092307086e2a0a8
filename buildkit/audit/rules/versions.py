"""Does each library have the symbol versions that are asked of it?"""

from collections import defaultdict
from collections.abc import Iterator

from buildkit.audit.libc_symbols import glibc_additions, may_provide_beyond_libc
from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.subject import Subject
from buildkit.audit.targets import Target
from buildkit.binary import Binary
from buildkit.binary.facts import VersionNeed
from buildkit.targets.versions import Numbers, dotted, newest_version, version_key

# Versions that mark a feature of the loader: the first glibc with each, and how to do without.
_LOADER_FEATURES: dict[str, tuple[Numbers, str]] = {
    "GLIBC_ABI_DT_RELR": ((2, 36), "relink with -Wl,-z,nopack-relative-relocs"),
    "GLIBC_ABI_DT_X86_64_PLT": ((2, 43), "relink with -Wl,-z,nomark-plt"),
    "GLIBC_ABI_GNU2_TLS": ((2, 43), "recompile with -mtls-dialect=gnu"),
}
_CXX_NAMESPACES = ("GLIBCXX", "CXXABI", "GCC")


def target_versions(subject: Subject) -> Iterator[Finding]:
    target = subject.target
    if target.libc != "glibc":
        return  # musl's loader ignores versions
    lacking: dict[tuple[Binary, str], list[VersionNeed]] = defaultdict(list)
    for link in subject.links:
        if link.provider or link.name in subject.provided or not target.has_library(link.name):
            continue
        for need in _needs(link.requester, link.name):
            namespace, _, number = need.version.partition("_")
            if not has_version(target, need.version):
                # One finding covers a namespace's numbered versions; each other stands alone.
                lacking[link.requester, namespace if version_key(number) else need.version].append(
                    need
                )
    for (binary, _), needs in lacking.items():
        yield _lacking_version(subject, binary, needs)


def unversioned_imports(subject: Subject) -> Iterator[Finding]:
    """Linking against a glibc that lacks a function leaves it undefined, with no version."""
    target, since = subject.target, glibc_additions()
    if target.libc != "glibc":
        return
    too_new = {name for name, version in since.items() if target.is_older_than(version)}
    for binary in subject.native:
        if not (names := too_new & binary.elf.required_imports):
            continue
        names = names.difference(*(need.symbols for need in binary.elf.version_needs))
        if names := {n for n in names if not _may_be_elsewhere(subject, binary, n)}:
            shown = listing(f"{name} ({dotted(since[name])})" for name in names)
            message = f"uses {shown} from a newer glibc; {target.name} has {dotted(target.version)}"
            fix = "do without it on this target; -Wl,-z,defs shows this when linking"
            yield finding("glibc-too-new", binary.path, message, fix)


def _may_be_elsewhere(subject: Subject, binary: Binary, symbol: str) -> bool:
    if any(symbol in other.elf.exports for other in subject.native):
        return True
    loads = (load for load in subject.loads if binary in load.members)
    outside = {link.name for load in loads for link in load.links if not link.provider}
    return may_provide_beyond_libc(outside, symbol, subject.target)


def bundled_versions(subject: Subject) -> Iterator[Finding]:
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
            yield finding("bundled-too-old", link.requester.path, message)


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
    if version_key(number) and namespace in target.ceilings:
        return version_key(number) <= target.ceilings[namespace]
    if (
        version_key(number)
        and namespace == "GLIBC"
        and version_key(number)[:2] <= target.version[:2]
    ):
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
    known = map(version_key, target.policy.versions.get(namespace, ()))
    newest = target.ceilings.get(namespace) or max(known, default=())
    return f"{namespace}_{dotted(newest)}" if newest else f"no {namespace} version"


def _evidence(needs: list[VersionNeed]) -> str:
    """Newest first, each with the symbols that need it."""
    symbols: dict[str, list[str]] = defaultdict(list)
    for need in sorted(
        needs, key=lambda n: version_key(n.version.rpartition("_")[2]), reverse=True
    ):
        symbols[need.version] += need.symbols
    return ", ".join(f"{v} ({listing(names)})" if names else v for v, names in symbols.items())
