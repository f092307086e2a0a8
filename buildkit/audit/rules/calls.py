"""Does a library export the functions that Python code calls in it through ctypes?"""

from collections.abc import Iterator

from buildkit.audit.libc_symbols import may_provide
from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.subject import Subject
from buildkit.binary import Binary
from buildkit.binary.loader import load
from buildkit.binary.python_module import Handle


def ctypes_calls(subject: Subject) -> Iterator[Finding]:
    libraries = [binary for binary in subject.native if binary.elf.kind == "library"]
    for handle in subject.artifact.python.handles:
        if not handle.required_calls or not (candidates := _opened_by(handle, libraries)):
            continue
        # dlsym also searches the library's dependencies.
        musl = subject.target.libc == "musl"
        loads = [load(library, subject.artifact.at, musl=musl) for library in candidates]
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
    """The libraries that its path names, or else the one that has most of its functions."""
    if named := [b for b in libraries if any(map(b.is_named_by, handle.strings))]:
        return named

    def share(library: Binary) -> float:
        return len(library.elf.exports.intersection(handle.required_calls)) / len(
            handle.required_calls
        )

    best = max(libraries, key=share, default=None)
    return [best] if best and share(best) >= 0.5 else []
