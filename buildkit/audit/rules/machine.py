"""Is a binary for the target's processor, C library and loader?"""

import shlex
from collections.abc import Iterator

from buildkit.audit.catalog import Severity
from buildkit.audit.libc_symbols import musl_lacks
from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.subject import Subject
from buildkit.binary import Binary


def cpu_and_libc(subject: Subject) -> Iterator[Finding]:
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
    target = subject.target
    for binary in subject.native:
        level = binary.elf.isa_level
        if level and target.cpu_level and level > target.cpu_level:
            has = "x86-64" if target.cpu_level == 1 else f"x86-64-v{target.cpu_level}"
            message = f"needs x86-64-v{level}; {target.name} promises only {has}"
            yield finding("cpu-level", binary.path, message, f"rebuild with -march={has}")


def interpreter(subject: Subject) -> Iterator[Finding]:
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
    needs = (need for need in binary.elf.version_needs if need.version.startswith("GLIBC_"))
    names = binary.elf.required_imports.intersection(n for need in needs for n in need.symbols)
    return [name for name in names if musl_lacks(name, subject.target)]
