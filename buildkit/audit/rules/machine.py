"""Check a binary against the target's machine: its processor, libc, loader, GPUs and kernel."""

import re
import shlex
from collections.abc import Iterable, Iterator

from buildkit.audit.findings import Finding, Severity, finding, listing
from buildkit.audit.subject import Subject
from buildkit.audit.system_libraries import musl_lacks
from buildkit.audit.target import Gpus, capability, driver_need
from buildkit.binary.artifact import Binary
from buildkit.binary.facts import CudaFacts, DeviceCode
from buildkit.core.versions import dotted
from buildkit.cuda.releases import crosses_jetson, driver_for_ptx, runs_on

_MOST_SHOWN = 12
_ANY_PROCESS = re.compile(r"^/proc/(%\w+|\{\w*\}|\d+|thread-self)(?=/|$)")
_SYSFS = re.compile(r"/sys/(block|bus|class|dev|devices|firmware|fs|hypervisor|kernel|module)\b")
# libc's functions that cannot work without the system call of the same name.
_WRAPPERS = """
    acct adjtimex alarm capget capset chroot clock_adjtime clock_settime close_range
    copy_file_range epoll_pwait2 fallocate fanotify_init fgetxattr flistxattr flock fork
    fremovexattr fsetxattr getitimer getpriority getrandom getresgid getresuid getrusage getsid
    getxattr inotify_add_watch inotify_init inotify_init1 inotify_rm_watch lgetxattr listxattr
    llistxattr lremovexattr lsetxattr madvise memfd_create mincore mknod mknodat mlock mlock2
    mlockall mount mq_open mremap msgctl msgget msgrcv msgsnd munlock munlockall pause personality
    pidfd_open pkey_alloc pkey_mprotect prctl process_vm_readv process_vm_writev ptrace readahead
    recvmmsg removexattr sched_get_priority_max sched_get_priority_min sched_getaffinity
    sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setparam
    sched_setscheduler semctl semget semop semtimedop sendfile setgid setgroups sethostname
    setitimer setns setregid setresgid setresuid setreuid setsid settimeofday setuid setxattr shmat
    shmctl shmdt shmget socket splice sync_file_range syncfs sysinfo tee timer_create timer_delete
    timer_gettime timer_settime timerfd_create times unshare vfork vmsplice waitid
"""
_SYSCALL_OF = {name: name for name in _WRAPPERS.split()} | {
    "daemon": "fork",
    "forkpty": "fork",
    "mkfifo": "mknod",
    "posix_fadvise": "fadvise64",
    "posix_fadvise64": "fadvise64",
    "pthread_setschedparam": "sched_setscheduler",
    "signalfd": "signalfd4",
}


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
    test = subject.command("test") if subject.artifact.wheel else None
    for binary in subject.native:
        if paths := [path for path in _path_prefixes(binary.kernel_paths) if limits.lacks(path)]:
            message = f"names paths that {name} lacks: {listing(paths, _MOST_SHOWN)}"
            yield finding("missing-path", binary.path, message, test)
        wrappers = binary.elf.imports.intersection(_SYSCALL_OF)
        if calls := [call for call in wrappers if limits.lacks(_SYSCALL_OF[call])]:
            message = f"imports calls that {name} lacks: {listing(calls, len(_SYSCALL_OF))}"
            yield finding("missing-syscall", binary.path, message, test)


def _path_prefixes(paths: Iterable[str]) -> Iterator[str]:
    """Cut each path to its first parts, and to what comes before a placeholder."""
    for path in paths:
        if path.startswith("/proc/") or _SYSFS.match(path):  # and not a header, like /sys/types.h
            fixed = re.split(r"[%{]", _ANY_PROCESS.sub("/proc/self", path))[0]
            yield "/".join(fixed.split("/")[:4]).rstrip("/.")
