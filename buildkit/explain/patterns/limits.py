"""What programs say when the machine has no more disk, memory, threads or files for them."""

from buildkit.explain.pattern import ErrorPattern

PATTERNS = (
    ErrorPattern(
        "resource-limit",
        "No space left on device|Disk quota exceeded",
        "the disk is full",
        "free some space, as with buildkit cache prune; the same command resumes",
    ),
    ErrorPattern(
        "resource-limit",
        "Killed signal terminated|unable to execute command: Killed|memory exhausted"
        r"|(?:cc1\w*|LLVM ERROR): out of memory|internal compiler error: Killed"
        r"|terminated with signal 9|signal: 9, SIGKILL|died due to signal 9",
        "the compiler ran out of memory",
        "run fewer jobs with -j; the build resumes",
    ),
    ErrorPattern(
        "resource-limit",
        r"libgomp: Thread creation failed|can't start new thread|OMP: Error #34:"
        r"|unable to create (?:new )?native thread|fork: (?:retry: )?Resource temporarily"
        r"|pthread_create(?:\(\))?(?: failed)?[:,]? (?:Resource temporarily|\(EAGAIN)"
        r"|what\(\): Resource temporarily unavailable",
        "the process may start no more threads",
        "set OMP_NUM_THREADS to fewer, or raise ulimit -u or the container's limit on processes; "
        "Docker before 20.10.10 refuses every thread of glibc 2.34 and later",
    ),
    ErrorPattern(
        "resource-limit",
        "Too many open files",
        "the process may open no more files",
        "raise ulimit -n",
    ),
    ErrorPattern(
        "resource-limit",
        r"std::bad_alloc(?!: cuda)|MemoryError: Unable to allocate|Out of memory: Kill"
        r"|reason: OOMKilled|oom[-_]kill event"
        r"|OutOfMemoryError: (?:Java heap|Direct buffer|Cannot allocate|Physical)"
        r"|insufficient memory for the Java Runtime",
        "the process ran out of memory",
        "give it more (in Java, with -Xmx or JavaCPP's maxbytes), or use less data at once",
    ),
    ErrorPattern(
        "resource-limit",
        "CUDA out of memory|cudaErrorMemoryAllocation|CUDA error: out of memory",
        "the GPU ran out of memory",
        "use smaller batches, and see with nvidia-smi what else is using it",
    ),
)
