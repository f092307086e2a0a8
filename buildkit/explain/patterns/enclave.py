"""What Occlum and Gramine, and programs within their limits, complain of."""

from buildkit.explain.pattern import ErrorPattern

_ABSENT = r"(?:No such file or directory|Function not implemented)"
_PROC = r"(?P<file>/proc/(?:self|\d+)/(?:statm|status|smaps\w*|task|cgroup|mountinfo))\b"
_PATCHED = (
    "for catboost, run buildkit wheel catboost --profile occlum (or gramine), which patches this; "
    "linking to the enclave's glibc does not help"
)
_KERNEL_HEAP = "raise resource_limits.kernel_space_heap_size in Occlum.json"

PATTERNS = (
    ErrorPattern(
        "missing-path",
        rf"(?:can't open '|{_ABSENT}: ')(?={_PROC})/proc/",
        "does not exist there; an enclave has only a part of /proc",
        _PATCHED + ". Other programs can use sysinfo() or /proc/meminfo",
        unless="nosuchprocess",  # psutil's word for a process that has merely ended
    ),
    ErrorPattern(
        "missing-syscall",
        r"rusage failed",
        "getrusage is not implemented there, as in Occlum and Gramine",
        _PATCHED,
    ),
    ErrorPattern(
        "missing-syscall",
        r"\[Errno 38\] Function not implemented(?!: '/proc/)",
        "a system call is not implemented there; Occlum lacks fork and getrusage, and Gramine "
        "getrusage, flock, links and setting a file's times, among others",
        "in Occlum, start processes with a Python of 3.10 or later and the spawn method; in "
        "Gramine, copy with shutil.copyfile; buildkit run --profile occlum (or gramine) "
        "reproduces the limits",
    ),
    ErrorPattern(
        "missing-path",
        r"_multiprocessing\.SemLock\(.{0,200}?FileNotFoundError",
        "multiprocessing's locks, queues and pools need /dev/shm, which Gramine lacks",
        "use threads, as in concurrent.futures.ThreadPoolExecutor",
    ),
    ErrorPattern(
        "missing-path",
        r"Disallowing write/append to a trusted file '(?P<file>[^'\n]+)'",
        "is a trusted file of Gramine's, and those are read-only",
        "write under /tmp, or to an encrypted mount in the manifest",
    ),
    ErrorPattern(
        "resource-limit",
        r"There are no available TCS pages left for a new thread",
        "the Gramine enclave has no free thread slot",
        "raise sgx.max_threads in the manifest, or bundle with more --headroom",
    ),
    ErrorPattern(
        "resource-limit",
        r"Out-of-memory in library OS",
        "the Gramine enclave's memory is used up",
        "raise sgx.enclave_size in the manifest, or bundle with more --memory",
    ),
    ErrorPattern(
        "missing-syscall",
        r"Unimplemented or unknown syscall",
        "Occlum refused a system call; many callers, such as OpenBLAS with mbind, carry on",
        "see whether the program copes, with buildkit run --profile occlum",
        severity="warning",
    ),
    ErrorPattern(
        "not-pie",
        r"unknown executable file format",
        "Occlum starts only position-independent programs, and this is not one",
    ),
    ErrorPattern(
        "not-pie",
        r"cannot find the interpreter segment",
        "Occlum does not start statically linked programs",
    ),
    ErrorPattern(
        "resource-limit",
        r"blas_thread_init: pthread_create failed for thread \d+ of (?P<threads>\d+)",
        "OpenBLAS wants {threads} threads, one for each of the host's cores, and cannot have them",
        "set OPENBLAS_NUM_THREADS=4; in Occlum, do so under env.default in Occlum.json, or raise "
        "max_num_of_threads and user_space_size",
    ),
    ErrorPattern(
        "resource-limit",
        r"Failed to enter the enclave.{0,100}? error code 0x1003",
        "the enclave has no free thread slot",
        "raise resource_limits.max_num_of_threads in Occlum.json",
    ),
    ErrorPattern(
        "resource-limit",
        r"memory allocation of \d+ bytes failed",
        "Occlum's kernel heap is probably full",
        _KERNEL_HEAP,
        alongside="occlum",
    ),
    ErrorPattern(
        "resource-limit",
        r"failed to map segment from shared object",
        "the enclave has no room left to map a library",
        _KERNEL_HEAP + ", and user_space_size",
        alongside="occlum",
    ),
    ErrorPattern(
        "resource-limit",
        r"(?<!memory exhausted: )Cannot allocate memory(?! in static TLS)",
        "the enclave's memory, which is fixed when it is built, is used up",
        "raise resource_limits.user_space_size in Occlum.json",
        alongside="occlum",
    ),
    ErrorPattern(
        "resource-limit",
        r"panicked at.{0,300}?rcore-fs-unionfs",
        "Occlum's file system panicked; the cause is not established, but a full kernel heap or "
        "an instance damaged by an earlier crash is suspected",
        _KERNEL_HEAP + ", and build a fresh instance",
    ),
    ErrorPattern(
        "no-sgx-device",
        r"Invalid SGX device",
        "the enclave was built for SGX hardware, and there is no SGX device",
    ),
)
