"""Check that the loader can map a binary: its stack, TLS, segments and relocations."""

from collections.abc import Iterator

from buildkit.audit.findings import Finding, finding, listing
from buildkit.audit.subject import Subject
from buildkit.binary.artifact import Binary
from buildkit.binary.facts import ElfFacts
from buildkit.target.platforms import policies

_STACK_EXECUTABLE_BY_DEFAULT = ("x86_64", "i686")
_REFUSES_EXECUTABLE_STACK = (2, 41)
_STATIC_TLS_RESERVE = 1664
_STATIC_TLS_SLACK = 64  # what rounding the reserve up can add
_RESERVE = f"glibc keeps only about {_STATIC_TLS_RESERVE} for dlopen"
_SMALL_PAGE, _LARGE_PAGE = 4096, 65536
_IGNORES_SEGMENT_ALIGNMENT = (2, 35)
MUSL_WITH_RELR = (1, 2, 4)


def wants_executable_stack(elf: ElfFacts) -> bool:
    """Whether a binary asks for an executable stack, or gets one by default."""
    by_default = elf.stack == "unstated" and elf.machine in _STACK_EXECUTABLE_BY_DEFAULT
    return elf.stack == "executable" or by_default


def executable_stack(subject: Subject) -> Iterator[Finding]:
    """Report libraries that dlopen would have to make the stack executable for."""
    target = subject.target
    # Of a processor that has no manylinux, such as MIPS, the default is not known.
    is_known_glibc = target.libc == "glibc" and policies("glibc", target.arch)
    refused = is_known_glibc and (
        target.includes_later_libcs or not target.is_older_than(_REFUSES_EXECUTABLE_STACK)
    )
    for binary in subject.native:
        if binary not in subject.opened or not wants_executable_stack(binary.elf):
            continue
        why = "asks" if binary.elf.stack == "executable" else "has no PT_GNU_STACK, and so asks"
        outcome = "musl never grants" if target.libc == "musl" else "glibc 2.41 and later refuse"
        message = f"{why} for an executable stack, which {outcome}"
        fix = subject.repair_or("relink with -Wl,-z,noexecstack")
        yield finding(
            "executable-stack", binary.path, message, fix, "error" if refused else "warning"
        )


def dlopen_flags(subject: Subject) -> Iterator[Finding]:
    """Report libraries and modules that glibc's dlopen refuses."""
    if subject.target.libc != "glibc":
        return
    for binary in subject.native:
        is_module = binary.elf.is_extension_module and binary.name.endswith(".so")
        if binary.elf.refuses_dlopen and (is_module or binary in subject.opened):
            how = "as a program" if binary.elf.kind == "program" else "with -z nodlopen"
            yield finding("dlopen-refused", binary.path, f"is linked {how}, so dlopen refuses it")


def static_tls(subject: Subject) -> Iterator[Finding]:
    """Report libraries that take room in the loader's reserve for static TLS."""
    placed: dict[Binary, None] = {}
    preloaded = {each.root for each in subject.loads if _is_allocator(each.root.elf)}
    for load in subject.loads:
        if load.root.elf.kind == "program":
            continue  # what loads at start-up gets all the room it needs
        borrowed = {name for member in load.members for name in member.elf.static_tls_imports}
        owners = [
            member
            for member in load.members
            if member.elf.tls_size and (member.elf.uses_static_tls or borrowed & member.elf.exports)
        ]
        placed.update(dict.fromkeys(owners))
        sizes = [owner.elf.tls_size for owner in owners]
        together = sum(sizes) > _STATIC_TLS_RESERVE + _STATIC_TLS_SLACK >= max(sizes, default=0)
        if together and subject.target.libc == "glibc" and load.root not in preloaded:
            message = (
                f"needs {sum(sizes)} bytes of static (initial-exec) TLS in all, for "
                f"{listing(owner.name for owner in owners)}; {_RESERVE}"
            )
            yield finding("static-tls", load.root.path, message)
    for binary in filter(subject.owns, placed):
        size = binary.elf.tls_size
        message = f"needs {size} bytes of static (initial-exec) TLS"
        if binary in preloaded:
            message += ", which is safe only if this allocator is loaded by LD_PRELOAD"
            yield finding("static-tls", binary.path, message, None, "warning")
        elif subject.target.libc == "musl":
            yield finding("static-tls", binary.path, f"{message}, which musl cannot dlopen")
        elif size > _STATIC_TLS_RESERVE + _STATIC_TLS_SLACK:
            yield finding("static-tls", binary.path, f"{message}; {_RESERVE}")
        else:
            message += f", out of about {_STATIC_TLS_RESERVE} that the whole process shares"
            fix = "if loading fails for lack of static TLS, import this before other libraries"
            yield finding("static-tls", binary.path, message, fix, "warning")


def _is_allocator(elf: ElfFacts) -> bool:
    return {"malloc", "free"} <= elf.exports and not elf.is_extension_module


def alignment(subject: Subject) -> Iterator[Finding]:
    """Report segments that are misaligned, too short, or aligned for too small a page."""
    target = subject.target
    strict = target.libc == "glibc" and target.is_older_than(_IGNORES_SEGMENT_ALIGNMENT)
    for binary in subject.native:
        segments = binary.elf.segments
        for segment in segments:
            skew = segment.address - segment.offset
            unit = max(segment.align, _SMALL_PAGE)
            if skew % unit:
                # The kernel maps programs, and cares only about pages.
                fatal = skew % _SMALL_PAGE or (strict and binary.elf.kind == "library")
                message = (
                    f"has a segment at address {segment.address:#x} and offset "
                    f"{segment.offset:#x}, which differ modulo its alignment of {unit:#x}"
                )
                if not fatal:
                    message += "; glibc before 2.35 refuses such a library"
                yield finding(
                    "misaligned-segment",
                    binary.path,
                    message,
                    None,
                    "error" if fatal else "warning",
                )
                break
        if binary.elf.tables_beyond_segments:
            message = (
                "has tables past the end of their segment; it loads, as whole pages are mapped"
            )
            fix = "relink it, and do not strip or edit it again"
            yield finding("damaged-elf", binary.path, message, fix, "warning")
        smallest = min(segment.align for segment in segments)
        if target.arch == "aarch64" and smallest < _LARGE_PAGE:
            message = (
                f"has segments aligned to {smallest} bytes; aarch64 pages can have {_LARGE_PAGE}"
            )
            yield finding("page-size", binary.path, message)


def relocations(subject: Subject) -> Iterator[Finding]:
    """Report text relocations, and DT_RELR on a musl that ignores it."""
    target = subject.target
    ignores_relr = target.libc == "musl" and target.version < MUSL_WITH_RELR
    for binary in subject.native:
        if binary.elf.text_relocations:
            message = "has text relocations, so it will not load where writable code is forbidden"
            yield finding("text-relocations", binary.path, message)
        if ignores_relr and binary.elf.packed_relocations and not binary.elf.is_static:
            message = "uses DT_RELR, and so crashes on musl before 1.2.4"
            yield finding("packed-relocations", binary.path, message)


def floating_point_mode(subject: Subject) -> Iterator[Finding]:
    """Report libraries that were linked with -ffast-math's start-up code."""
    for binary in subject.native:
        if binary.elf.flushes_subnormals and binary in subject.opened:
            message = "makes the process that loads it flush subnormal numbers to zero"
            yield finding("fast-math", binary.path, message)
