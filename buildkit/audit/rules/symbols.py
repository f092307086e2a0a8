"""Check that some library provides every symbol. A library that is not an input may have any."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from buildkit.audit.findings import Finding, finding, listing
from buildkit.audit.subject import Subject
from buildkit.audit.system_libraries import may_provide
from buildkit.binary import loader
from buildkit.binary.artifact import Binary
from buildkit.binary.ctypes_calls import Handle
from buildkit.binary.loader import Load
from buildkit.binary.symbols import demangle

_FROM_THE_HOST_PROCESS = re.compile(r"_?H?Py|JNI_|JVM_|JAWT_")
# The parts of GCC's C++ library that come only in static libraries of their own.
_STATIC_ONLY = {
    "12experimental10filesystem": "link with -lstdc++fs, after the files that use it",
    "stacktrace": "link with -lstdc++exp, after the files that use it",
}
# std::string, as _GLIBCXX_USE_CXX11_ABI=1 and =0 mangle it.
_NEW_STRING = re.compile(r"St7__cxx11|B5cxx11")
_OLD_STRING = re.compile(r"Ss|Sb")
_FUNCTION_NAME = re.compile(r"_Z(?:N[KVRO]*)?")
_NAME_PART = re.compile(r"(\d{1,4})|[CD]\d")


def undefined_symbols(subject: Subject) -> Iterator[Finding]:
    """Report imported symbols that no library in the binary's reach defines."""
    unresolved: dict[Binary, set[str]] = defaultdict(set)
    wanted: dict[Binary, Set[str]] = {}
    for load in subject.loads:
        outside = {link.name for link in load.links if not link.provider}
        for member in filter(subject.owns, load.members):
            if member not in wanted:
                wanted[member] = _beyond_direct_needs(subject, member, load)
            if names := _without_exports(wanted[member], load.members):
                yield from _string_abi(subject, member, names, load, outside)
                unresolved[member].update(
                    name for name in names if not may_provide(outside, name, subject.target)
                )
    wheel = subject.artifact.wheel
    if subject.artifact.python.loads_globally and wheel and wheel.requires:
        return  # a dependency's library may have been opened with RTLD_GLOBAL
    for binary, names in unresolved.items():
        yield from _unlinked_providers(subject, binary, names)
        # Another binary may be the program that loads this one, or be loaded globally before it.
        names = _without_exports(names, subject.native)
        if names := names - _other_spellings(names, subject.native).keys():
            libc = " (musl included)" if subject.target.libc == "musl" else ""
            message = f"uses {listing(names)}, which no library in its reach{libc} provides"
            fixes = (fix for part, fix in _STATIC_ONLY.items() if any(part in n for n in names))
            yield finding("undefined-symbol", binary.path, demangle(message), next(fixes, None))


def unreliable_symbols(subject: Subject) -> Iterator[Finding]:
    """Report symbols that only some distributions' builds of a library export."""
    target = subject.target
    for link in subject.links:
        unreliable = target.policy.unreliable_symbols.get(link.name)
        if not unreliable or link.provider or not target.version or link.name in subject.provided:
            continue
        if names := link.requester.elf.required_imports & unreliable:
            message = f"uses {listing(names)}, which {target.name} does not promise in {link.name}"
            yield finding("undefined-symbol", link.requester.path, message, subject.rebuild)


def _unlinked_providers(subject: Subject, binary: Binary, names: Set[str]) -> Iterator[Finding]:
    """Report a module that uses a bundled library without linking to it.

    Python opens each extension module in a scope of its own, unless it is told otherwise.
    """
    artifact = subject.artifact
    if not (names and artifact.wheel and binary.elf.is_extension_module):
        return
    providers = [other for other in subject.native if names & other.elf.exports]
    if not providers or artifact.python.loads_globally:
        return
    if any(provider.elf.kind == "program" for provider in providers):
        return  # the wheel may have an interpreter of its own
    used = demangle(listing(names & providers[0].elf.exports))
    message = f"uses {used} from {providers[0].path}, but is not linked to it"
    if any("dlopen" in other.elf.imports for other in subject.native):
        message += "; it loads only if C code opens that first, with RTLD_GLOBAL"
        yield finding("undefined-symbol", binary.path, message, None, "warning")
    else:
        yield finding("undefined-symbol", binary.path, message)


def _beyond_direct_needs(subject: Subject, binary: Binary, load: Load) -> Set[str]:
    """Return the imports that the direct dependencies do not define. They are few."""
    direct = {link.name: link.provider for link in load.links if link.requester is binary}
    names = binary.elf.required_imports
    if subject.target.libc == "glibc":  # a version ties a symbol to a library, checked elsewhere
        needs = (need for need in binary.elf.version_needs if not direct.get(need.library))
        names = names.difference(*(need.symbols for need in needs))
    left = _without_exports(names, [provider for provider in direct.values() if provider])
    return {name for name in left if not _FROM_THE_HOST_PROCESS.match(name)}


def _without_exports(names: Set[str], providers: Sequence[Binary]) -> set[str]:
    left = set(names)
    for provider in providers:
        if not left:
            break
        left -= left & provider.elf.exports
    return left


def _string_abi(
    subject: Subject, binary: Binary, names: Set[str], load: Load, outside: Set[str]
) -> Iterator[Finding]:
    """Report symbols that a library defines only for the other std::string ABI.

    The library may be in another input, as torch is for an extension of it.
    """
    neighbours = [b for other in subject.others for name in outside for b in other.named(name)]
    names = _without_exports(names, neighbours)
    mismatched = _other_spellings(names, [*load.members, *neighbours])
    for provider in dict.fromkeys(provider for provider, _ in mismatched.values()):
        own = sorted(name for name, (found, _) in mismatched.items() if found is provider)
        spelling = mismatched[own[0]][1]
        abi = int(bool(_NEW_STRING.search(spelling)))
        message = f"uses {listing(own, 3)}; {provider.path} has the other string ABI's {spelling}"
        fix = f"rebuild {binary.name} with -D_GLIBCXX_USE_CXX11_ABI={abi}"
        yield finding("cxx-string-abi", binary.path, message, fix)


def _other_spellings(names: Set[str], providers: Sequence[Binary]) -> dict[str, tuple[Binary, str]]:
    """Map each name to a function of the same name that uses the other string ABI."""
    found = {}
    for name in names:
        if not (prefix := _qualified_name(name)):
            continue
        for provider in providers:
            namesakes = provider.elf.exports_starting_with(prefix)
            other = (n for n in namesakes if _qualified_name(n) == prefix and _differ(name, n))
            if spelling := next(other, None):
                found[name] = provider, spelling
                break
    return found


def _qualified_name(symbol: str) -> str:
    """Return a mangled name up to its ABI tag, template arguments or parameters."""
    if not (start := _FUNCTION_NAME.match(symbol)):
        return ""
    end = start.end()
    while part := _NAME_PART.match(symbol, end):
        end = part.end() + int(part[1] or 0)
        if "N" not in start[0]:
            break
    return symbol[:end] if end > start.end() else ""


def _differ(one: str, other: str) -> bool:
    """Whether one mangled name uses the new std::string, and the other the old one."""
    new, old = (one, other) if _NEW_STRING.search(one) else (other, one)
    if not _NEW_STRING.search(new) or _NEW_STRING.search(old):
        return False
    return bool(_OLD_STRING.search(old)) or new.replace("B5cxx11", "") == old


def ctypes_calls(subject: Subject) -> Iterator[Finding]:
    """Report functions that Python code calls through ctypes, and that the library lacks."""
    libraries = [binary for binary in subject.native if binary.elf.kind == "library"]
    for handle in subject.artifact.python.handles:
        if not handle.required_calls or not (candidates := _opened_by(handle, libraries)):
            continue
        # dlsym also searches the library's dependencies.
        musl = subject.target.libc == "musl"
        loads = [loader.load(library, subject.at, musl=musl) for library in candidates]
        members = {member for each in loads for member in each.members}
        outside = {k.name for each in loads for k in each.links if not k.provider}
        # A library that cannot be seen is unlikely to hold the rest of this one's interface.
        missing = [
            f"{name} ({place})"
            for name, place in handle.required_calls.items()
            if not any(name in member.elf.exports for member in members)
            and not may_provide(outside, name, subject.target, unseen=False)
        ]
        if missing:
            message = f"does not export {listing(missing)}, which Python code calls through ctypes"
            yield finding("ctypes-symbol", candidates[0].path, message)


def _opened_by(handle: Handle, libraries: list[Binary]) -> list[Binary]:
    """Return the libraries that a handle names, or else the one with most of its functions."""
    if named := [b for b in libraries if any(map(b.is_named_by, handle.strings))]:
        return named

    calls = set(handle.required_calls)
    best = max(libraries, key=lambda each: len(calls & each.elf.exports), default=None)
    return [best] if best and len(calls & best.elf.exports) >= len(calls) / 2 else []
