"""What a platform that offers less than Linux, such as an enclave, will refuse."""

import re
from collections.abc import Iterable, Iterator

from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.subject import Subject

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


def programs(subject: Subject) -> Iterator[Finding]:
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
    """A file shows only that code may take these paths. Running it is the proof."""
    name, limits = subject.target.name, subject.target.limits
    if limits is None:
        return
    proof = subject.command("test") if subject.artifact.wheel else None
    for binary in subject.native:
        if paths := [path for path in _grouped(binary.kernel_paths) if limits.lacks(path)]:
            message = f"names paths that {name} lacks: {listing(paths, _MOST_SHOWN)}"
            yield finding("missing-path", binary.path, message, proof)
        wrappers = binary.elf.imports.intersection(_SYSCALL_OF)
        if calls := [call for call in wrappers if limits.lacks(_SYSCALL_OF[call])]:
            message = f"imports calls that {name} lacks: {listing(calls, len(_SYSCALL_OF))}"
            yield finding("missing-syscall", binary.path, message, proof)


def _grouped(paths: Iterable[str]) -> Iterator[str]:
    """Cut each path to its first parts, and to what comes before a placeholder."""
    for path in paths:
        if path.startswith("/proc/") or _SYSFS.match(path):  # and not a header, like /sys/types.h
            fixed = re.split(r"[%{]", _ANY_PROCESS.sub("/proc/self", path))[0]
            yield "/".join(fixed.split("/")[:4]).rstrip("/.")
