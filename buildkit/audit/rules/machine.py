"""Check that the target's processor, loader, GPUs and kernel can map a binary and run it."""

import re
import shlex
from collections.abc import Iterable, Iterator

from buildkit.audit.findings import Finding, Severity, finding, library_table, listing
from buildkit.audit.subject import Subject
from buildkit.audit.system_libraries import musl_lacks
from buildkit.audit.target import Gpus, capability, driver_need
from buildkit.binary.artifact import Binary
from buildkit.binary.facts import CudaFacts, DeviceCode, ElfFacts
from buildkit.core.versions import dotted
from buildkit.cuda.releases import crosses_jetson, driver_for_ptx, runs_on
from buildkit.target.platforms import policies

_MOST_SHOWN = 12
_ANY_PROCESS = re.compile(r"^/proc/(%\w+|\{\w*\}|\d+|thread-self)(?=/|$)")
_SYSFS = re.compile(r"/sys/(block|bus|class|dev|devices|firmware|fs|hypervisor|kernel|module)\b")

_STACK_EXECUTABLE_BY_DEFAULT = ("x86_64", "i686")
_REFUSES_EXECUTABLE_STACK = (2, 41)
_STATIC_TLS_RESERVE = 1664
_STATIC_TLS_SLACK = 64  # what rounding the reserve up can add
_RESERVE = f"glibc keeps only about {_STATIC_TLS_RESERVE} for dlopen"
_SMALL_PAGE, _LARGE_PAGE = 4096, 65536
_IGNORES_SEGMENT_ALIGNMENT = (2, 35)
MUSL_WITH_RELR = (1, 2, 4)


def cpu_and_libc(subject: Subject) -> Iterator[Finding]:
    """Report binaries for another processor or another C library."""
    target = subject.target
    for binary in subject.binaries:
        elf = binary.elf
        if elf.machine != target.arch:
            message = f"is built for {elf.machine}; {target.name} runs {target.arch}"
            yield finding("wrong-cpu", binary.path, message, subject.rebuild)
        elif elf.libc_evidence and elf.libc != target.libc:
            libc, evidence = elf.libc_evidence
            built_for = "another system" if libc == "other" else libc
            message = f"is linked for {built_for} ({evidence}); {target.name} has {target.libc}"
            if target.libc == "musl" and (lacking := _glibc_only(binary, subject)):
                message += f", which lacks {listing(lacking)}"
            yield finding("wrong-libc", binary.path, message, subject.rebuild)


def cpu_level(subject: Subject) -> Iterator[Finding]:
    """Report binaries that are marked for a higher x86-64 level than the target's."""
    target = subject.target
    for binary in subject.native:
        level = binary.elf.isa_level
        if level and target.cpu_level and level > target.cpu_level:
            has = "x86-64" if target.cpu_level == 1 else f"x86-64-v{target.cpu_level}"
            message = f"needs x86-64-v{level}; {target.name} promises only {has}"
            yield finding("cpu-level", binary.path, message, f"rebuild with -march={has}")
        elif level and level > 1 and target.cpu_is_assumed:
            message = f"needs x86-64-v{level}, which a profile without 'cpu' is assumed to have"
            yield finding("cpu-level", binary.path, message, "set 'cpu' in the profile", "warning")


def interpreter(subject: Subject) -> Iterator[Finding]:
    """Report binaries that name a dynamic loader which the target lacks."""
    target = subject.target
    for binary in subject.native:
        named = binary.elf.interpreter
        if named is None or target.interpreter in (None, named):
            continue
        message = f"names the interpreter {named}; {target.name} has {target.interpreter}"
        relink = f"relink with {shlex.quote(f'-Wl,--dynamic-linker={target.interpreter}')}"
        if binary.elf.kind == "library":
            message += " (this matters only if the library is run as a program)"
            yield finding("missing-interpreter", binary.path, message, relink, "warning")
        else:
            severity: Severity = "error" if target.is_fully_known else "warning"
            yield finding(
                "missing-interpreter", binary.path, message, subject.repair_or(relink), severity
            )


def _glibc_only(binary: Binary, subject: Subject) -> list[str]:
    """Return the symbols that a binary takes from glibc and that musl lacks."""
    needs = (need for need in binary.elf.version_needs if need.version.startswith("GLIBC_"))
    names = binary.elf.required_imports.intersection(n for need in needs for n in need.symbols)
    return [name for name in names if musl_lacks(name, subject.target)]


def gpu_code(subject: Subject) -> Iterator[Finding]:
    """Report GPU code that is unreadable, or that one of the target's GPUs cannot run."""
    gpus = subject.target.gpus
    for binary in subject.native:
        if not (cuda := binary.elf.cuda):
            continue
        if cuda.unreadable:
            message = f"has GPU code that cannot be read: {cuda.unreadable}"
            yield finding("unreadable-gpu-code", binary.path, message)
        if cuda.code:
            for gpu in gpus.architectures:
                yield from _on_one_gpu(binary.path, cuda, gpu, gpus)


def driver(subject: Subject) -> Iterator[Finding]:
    """Report binaries that need a newer NVIDIA driver than the target's."""
    gpus = subject.target.gpus
    for binary in subject.native if gpus.driver else ():
        if need := driver_need(binary.elf):
            message = (
                f"{need.reason}, which needs {need.driver}; {subject.target.name} has {gpus.driver}"
            )
            if need.driver.rules_out(gpus.driver):
                fix = f"upgrade the driver, or {subject.rebuild} and a CUDA older than {need.cuda}"
                yield finding("driver-too-old", binary.path, message, fix)
            elif not need.driver.is_known:
                yield _unknown_driver(binary.path, message, need.cuda)


def _unknown_driver(file: str, message: str, cuda: str) -> Finding:
    message += ", and buildkit does not know this release well enough to tell if that will do"
    fix = f"look up the driver in the release notes of CUDA {cuda}"
    return finding("driver-too-old", file, message, fix, severity="warning")


def _on_one_gpu(file: str, cuda: CudaFacts, gpu: int, gpus: Gpus) -> Iterator[Finding]:
    name = f"compute capability {capability(gpu)}"
    fix = f"rebuild with --compute {','.join(map(capability, gpus.architectures))}"
    usable = _usable(cuda.code, gpu)
    if not usable:
        message = f"has nothing that runs on {name}: only {cuda}"
        if any(crosses_jetson(piece, gpu) for piece in cuda.code):
            message += "; machine code does not cross between Jetson and other GPUs"
        yield finding("no-gpu-code", file, message, fix)
        return
    if all(piece.kind == "ptx" for piece in usable):
        oldest = min(usable, key=lambda piece: piece.toolkit)
        needed = driver_for_ptx(dotted(oldest.toolkit))
        message = f"has only PTX for {name}"
        if needed:
            message += f", from CUDA {dotted(oldest.toolkit)}, which needs {needed}"
        if needed and needed.rules_out(gpus.driver):
            message += f"; the target has {gpus.driver}"
            yield finding("driver-too-old", file, message, f"upgrade the driver, or {fix}")
        else:
            yield finding("ptx-only", file, f"{message}; compiling it delays the first use", fix)
            if needed and gpus.driver and not needed.is_known:
                message += f"; the target has {gpus.driver}"
                yield _unknown_driver(file, message, dotted(oldest.toolkit))
    lacking = sum(count for choice, count in cuda.fatbins.items() if not _usable(choice, gpu))
    if lacking and not _usable(cuda.relocatable_ptx, gpu):
        share = f"{lacking} of its {sum(cuda.fatbins.values())} fatbins"
        yield finding("partial-gpu-code", file, f"has nothing for {name} in {share}")


def _usable(code: Iterable[DeviceCode], gpu: int) -> list[DeviceCode]:
    return [piece for piece in code if runs_on(piece, gpu)]


def programs(subject: Subject) -> Iterator[Finding]:
    """Report programs that a target with `limits.pie_only`, such as Occlum, cannot start."""
    target = subject.target
    if not (target.limits and target.limits.pie_only):
        return
    for binary in subject.native:
        elf = binary.elf
        if elf.kind != "program":
            continue
        if elf.interpreter is None or not elf.position_independent:
            fault = "is static" if elf.interpreter is None else "is not PIE"
            message = f"{fault}; {target.name} starts only PIE programs that have an interpreter"
            yield finding("not-pie", binary.path, message)
        elif elf.headers_moved:
            message = f"has had its program headers moved, and {target.name} may refuse to start it"
            yield finding("moved-headers", binary.path, message)


def kernel_interfaces(subject: Subject) -> Iterator[Finding]:
    """Report system calls and /proc or /sys paths that the target lacks.

    A file shows only that its code may use them, so the fix is to run a test.
    """
    name, limits = subject.target.name, subject.target.limits
    if limits is None:
        return
    syscall_of = {call: call for call in library_table("syscall_wrappers")}
    syscall_of |= library_table("syscall_of")
    test = subject.command("test") if subject.artifact.wheel else None
    for binary in subject.native:
        if paths := [path for path in _path_prefixes(binary.kernel_paths) if limits.lacks(path)]:
            message = f"names paths that {name} lacks: {listing(paths, _MOST_SHOWN)}"
            yield finding("missing-path", binary.path, message, test)
        wrappers = binary.elf.imports.intersection(syscall_of)
        if calls := [call for call in wrappers if limits.lacks(syscall_of[call])]:
            message = f"imports calls that {name} lacks: {listing(calls, len(syscall_of))}"
            yield finding("missing-syscall", binary.path, message, test)


def _path_prefixes(paths: Iterable[str]) -> Iterator[str]:
    """Cut each path to its first parts, and to what comes before a placeholder."""
    for path in paths:
        if path.startswith("/proc/") or _SYSFS.match(path):  # and not a header, like /sys/types.h
            fixed = re.split(r"[%{]", _ANY_PROCESS.sub("/proc/self", path))[0]
            yield "/".join(fixed.split("/")[:4]).rstrip("/.")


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
                severity: Severity = "error" if fatal else "warning"
                yield finding("misaligned-segment", binary.path, message, None, severity)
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
    """Report text relocations, and DT_RELR where the loader ignores it."""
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
