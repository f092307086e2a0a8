"""Each known error text, in the words of the program that prints it."""

import re
import textwrap
from pathlib import Path

import pytest

from buildkit.audit import RULES
from buildkit.explain import CAUSES, explain_text
from buildkit.explain.log import cleaned
from buildkit.explain.patterns import PATTERNS
from buildkit.explain.symbol_origins import oldest_gcc
from tests.explain.families import FAMILIES

NOT_OPENED = "cannot open shared object file: No such file or directory"
FOR_THE_TARGET = ["conanfile.txt", "needs.libraries", "CMAKE_PREFIX_PATH", "libc.sysroot"]

# The text, its cause, its file, and words that the message or the fix must hold.
# fmt: off
CASES = [
    ("ImportError: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by /v/_C.abi3.so)",
     "glibc-too-new", "/v/_C.abi3.so", ["2.34", "/lib64/libc.so.6", "buildkit probe"]),
    ("/lib/libc.so.6: version `GLIBC_ABI_DT_RELR' not found (required by /p/grid.so)",
     "glibc-too-new", "/p/grid.so", ["2.36", "nopack-relative-relocs"]),
    ("OSError: /opt/anaconda/lib/libstdc++.so.6: version `GLIBCXX_3.4.20' not found "
     "(required by /my env/libxgboost.so)",
     "runtime-too-new", "/my env/libxgboost.so", ["GCC 4.9", "/opt/anaconda/", "conda install"]),
    ("/lib64/libstdc++.so.6: version `CXXABI_1.3.9' not found (required by ./a.so)",
     "runtime-too-new", "./a.so", ["GCC 5.1 or later on LD_LIBRARY_PATH"]),
    ("libstdc++.so.6: version `GLIBCXX_3.4.99' not found", "runtime-too-new", "", ["a newer GCC"]),
    ("ImportError: libctranslate2.so.4: cannot enable executable stack as shared object requires",
     "executable-stack", "libctranslate2.so.4", ["noexecstack"]),
    ("OSError: /s/libgomp-d22c30c5.so.1.0.0: cannot allocate memory in static TLS block",
     "static-tls", "/s/libgomp-d22c30c5.so.1.0.0", ["LD_PRELOAD"]),
    ("Error relocating /c/_c.so: x: initial-exec TLS resolves to dynamic definition in /c/_c.so",
     "static-tls", "/c/_c.so", ["musl", "global-dynamic"]),
    ("Found Intel OpenMP ('libiomp') and LLVM OpenMP ('libomp') loaded at\nthe same time.",
     "openmp-runtimes", "", ["MKL_THREADING_LAYER"]),
    ("OMP: Error #15: Initializing libiomp5.so, but found libomp.so already initialized.",
     "openmp-runtimes", "", ["libiomp5.so was loaded after libomp.so"]),
    ("ValueError: Mismatched version between the Python package and the native shared object.  "
     "Python package version: 2.1.4. Shared object version: 1.7.6. "
     "Shared object is loaded from: /opt/conda/lib/libxgboost.so.",
     "stale-library", "/opt/conda/lib/libxgboost.so", ["1.7.6", "2.1.4", "buildkit doctor"]),
    ("Mismatched version between the Python package and the native shared object",
     "stale-library", "", ["buildkit doctor"]),
    ("AttributeError: /opt/conda/lib/libxgboost.so: undefined symbol: XGDMatrixSetDenseInfo",
     "stale-library", "/opt/conda/lib/libxgboost.so", ["XGDMatrixSetDenseInfo"]),
    ("XGBoostLibraryNotFound: Cannot find XGBoost Library in the candidate path.",
     "missing-library", "", ["--force-reinstall"]),
    ("XGBoost Library (libxgboost.so) could not be loaded.", "load-failed", "libxgboost.so", []),
    ("cudaErrorNoKernelImageForDevice: no kernel image is available for execution on the device",
     "no-gpu-code", "", ["--compute", "CMAKE_CUDA_ARCHITECTURES"]),
    ("CUDA error 222: the provided PTX was compiled with an unsupported toolchain.",
     "driver-too-old", "", ["PTX", "driver"]),
    ("CUDA error 35: CUDA driver version is insufficient for CUDA runtime version",
     "driver-too-old", "", ["upgrade the driver"]),
    ("nvcc fatal   : Unsupported gpu architecture 'compute_35'",
     "gpu-architecture", "", ["CUDA 12 dropped it", "use CUDA 11"]),
    ("nvcc fatal   : Unsupported gpu architecture 'compute_101'",
     "gpu-architecture", "", ["CUDA 13 calls it 110", "use CUDA 12.9"]),
    ("nvcc fatal   : Unsupported gpu architecture 'compute_120'",
     "gpu-architecture", "", ["a newer CUDA"]),
    ("  Unknown CUDA Architecture Name 7.0,8.6 in CUDA_SELECT_NVCC_ARCH_FLAGS",
     "gpu-architecture", "", ["7.0,8.6", "'7.0 8.6'"]),
    ("#error -- unsupported GNU version! gcc versions later than 5 are not supported!",
     "cuda-host-compiler", "", ["CMAKE_CUDA_HOST_COMPILER=g++-5"]),
    ("No CMAKE_CUDA_COMPILER could be found.", "build-setup", "", ["CUDA_TOOLKIT_ROOT_DIR"]),
    (f"UnsatisfiedLinkError: /j/libjnind4jcuda.so: libcudart.so.8.0: {NOT_OPENED}",
     "missing-library", "/j/libjnind4jcuda.so", ["libcudart.so.8.0", "CUDA 8.0 "]),
    (f"libcudart.so.11.0: {NOT_OPENED}", "missing-library", "", ["CUDA 11 ", "platform-redist"]),
    (f"libcublas.so.11: {NOT_OPENED}", "missing-library", "", ["a part of CUDA,"]),
    (f"libcuda.so.1: {NOT_OPENED}", "driver-library", "", ["--gpus all"]),
    (f"OSError: libicuuc.so.74: {NOT_OPENED}", "missing-library", "", ["libicuuc.so.74"]),
    (f"java.lang.UnsatisfiedLinkError: /tmp/libxgboost4j.so: libgomp.so.1: {NOT_OPENED}",
     "missing-library", "/tmp/libxgboost4j.so", ["libgomp1"]),
    ("Error loading shared library libstdc++.so.6: No such file or directory (needed by /a/b.so)",
     "missing-library", "/a/b.so", ["libstdc++.so.6"]),
    ("ImportError: /n/_umath.so: ELF load command alignment not page-aligned",
     "page-size", "/n/_umath.so", ["max-page-size=65536"]),
    ("libgomp-a34b3233.so.1.0.0: ELF load command address/offset not properly aligned",
     "misaligned-segment", "libgomp-a34b3233.so.1.0.0", ["patchelf 0.18"]),
    ("OSError: /a/b.so: invalid ELF header", "damaged-elf", "/a/b.so", []),
    ("/usr/lib/x86_64-linux-gnu/libc.so: invalid ELF header", "wrong-libc", "", ["musl"]),
    (f"libc.musl-x86_64.so.1: {NOT_OPENED}", "wrong-libc", "", ["manylinux"]),
    ("bash: /v/bin/tool: cannot execute: required file not found",
     "missing-interpreter", "/v/bin/tool", ["buildkit audit /v/bin/tool"]),
    ("OSError: /a/b.so: wrong ELF class: ELFCLASS32", "wrong-cpu", "/a/b.so", ["32-bit"]),
    ("/a/b.so: CPU ISA level is lower than required", "cpu-level", "/a/b.so", []),
    ("Illegal instruction (core dumped)", "cpu-level", "", ["buildkit probe"]),
    ("ImportError: Error relocating /s/_catboost.so: __isnan: symbol not found",
     "wrong-libc", "/s/_catboost.so", ["musllinux"]),
    ("Error relocating /a/z.so: __kmpc_global_thread_num: symbol not found",
     "undefined-symbol", "/a/z.so", ["__kmpc_global_thread_num"]),
    ("ImportError: /f/cuda.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs",
     "cxx-string-abi", "/f/cuda.so", ["CXX11_ABI=0 and uses", "-D_GLIBCXX_USE_CXX11_ABI=1"]),
    ("ImportError: /f/a.so: undefined symbol: frob", "undefined-symbol", "/f/a.so", ["frob"]),
    ("logging.h:(.text+0x4f): undefined reference to `backtrace'",
     "glibc-only-source", "", ["-DDMLC_LOG_STACK_TRACE=0"]),
    ("fatal error: execinfo.h: No such file or directory", "glibc-only-source", "", ["musl"]),
    ("libb.so: undefined reference to `dlopen@GLIBC_2.34'", "glibc-too-new", "", ["2.34"]),
    ("  Compatibility with CMake < 3.5 has been removed from CMake.",
     "build-setup", "", ["CMAKE_POLICY_VERSION_MINIMUM=3.5"]),
    ("  Could NOT find BLAS (missing: BLAS_LIBRARIES)", "build-setup", "", ["OPENBLAS_PATH"]),
    ("  Failed to clone repository: 'https://example.invalid/flatbuffers.git'",
     "build-setup", "", ["insteadOf", "flatbuffers.git"]),
    ("c++: error: unrecognized command-line option \u2018-mprefetchwt1\u2019",
     "build-setup", "", ["GCC 14"]),
    ("ERROR: a-1-py3-none-manylinux_2_34_x86_64.whl is not a supported wheel on this platform.",
     "wrong-tag", "a-1-py3-none-manylinux_2_34_x86_64.whl", ["buildkit audit a-1-"]),
    ("FutureCancelledError: ('_argmax-06657a445bd2e0d811c6ff48d5860817', 44) "
     "cancelled for reason: unknown.", "version-conflict", "", ["3.0.2", "2024.10.0"]),
    ("File \"xgboost/dask/__init__.py\", line 760\nKeyError: 'tcp://127.0.0.1:40243'",
     "version-conflict", "", ["five", "3.0.2"]),
    ("TypeError: Unknown type: <class 'distributed.client.Future'>",
     "version-conflict", "", ["dask>=2025.5.0"]),
    ("File xgboost/dask/__init__.py\nAttributeError: 'tuple' object has no attribute 'divisions'",
     "version-conflict", "", ["2024.12.1"]),
    ("distributed.scheduler.KilledWorker: Attempted to run task", "node-failed", "", ["--dask"]),
    ("Warning: Versions of org.bytedeco:javacpp:1.5.7 and org.bytedeco:cuda:11.4-8.2-1.5.6 "
     "do not match.", "javacpp-mismatch", "", ["org.bytedeco:cuda:11.6-8.3-1.5.7"]),
    ("Warning: Version of org.bytedeco:openblas could not be found.",
     "javacpp-mismatch", "", ["META-INF/maven"]),
    ("java.lang.UnsatisfiedLinkError: no jnind4jcpu in java.library.path",
     "broken-jar", "", ["jnind4jcpu", "classifier"]),
    ("org.nd4j.linalg.factory.Nd4jBackend$NoAvailableBackendException: Please ensure",
     "broken-jar", "", ["META-INF/services"]),
    ("Caused by: java.lang.NullPointerException\n"
     "\tat org.nd4j.linalg.factory.Nd4j.initWithBackend(Nd4j.java:5148)",
     "broken-jar", "", ["nd4j-jcublas.properties"]),
    ("java.io.FileNotFoundException: /nd4j-jcublas.properties cannot be opened",
     "broken-jar", "nd4j-jcublas.properties", []),
    ("NoClassDefFoundError: Could not initialize class org.nd4j.linalg.factory.Nd4j",
     "load-failed", "", ["first error"]),
    ("CatBoostError: (Error 38: Function not implemented) util/system/file.cpp:856: "
     "can't open \"/proc/self/statm\" with mode RdOnly|Seq",
     "missing-path", "/proc/self/statm", ["buildkit wheel catboost --profile occlum"]),
    ("FileNotFoundError: [Errno 2] No such file or directory: '/proc/2/statm'",
     "missing-path", "/proc/2/statm", ["sysinfo"]),
    ("(Function not implemented) util/system/rusage.cpp:106: rusage failed",
     "missing-syscall", "", ["getrusage"]),
    ("OSError: [Errno 38] Function not implemented", "missing-syscall", "", ["fork"]),
    ("    sl = self._semlock = _multiprocessing.SemLock(\n        ^^^^^^^^\n"
     "FileNotFoundError: [Errno 2] No such file or directory", "missing-path", "", ["/dev/shm"]),
    ("[P1:T1:python3.11] error: Disallowing write/append to a trusted file 'main.py'",
     "missing-path", "main.py", ["read-only"]),
    ("error: There are no available TCS pages left for a new thread. Please try to increase",
     "resource-limit", "", ["sgx.max_threads"]),
    ("[P1:T1:python3.11] error: Out-of-memory in library OS", "resource-limit", "", ["--memory"]),
    ("[ERROR][T2][Mbind] Error = ENOSYS (#38): Unimplemented or unknown syscall",
     "missing-syscall", "", ["mbind"]),
    ("ENOEXEC (#8, Exec format error): unknown executable file format", "not-pie", "", ["-pie"]),
    ("EINVAL (#22): cannot find the interpreter segment", "not-pie", "", ["statically"]),
    ("OpenBLAS blas_thread_init: pthread_create failed for thread 37 of 104: Resource",
     "resource-limit", "", ["104", "OPENBLAS_NUM_THREADS"]),
    ("occlum-pal: Failed to enter the enclave to execute a LibOS thread with error code 0x1003",
     "resource-limit", "", ["max_num_of_threads"]),
    ("occlum run\nmemory allocation of 4096 bytes failed", "resource-limit", "", ["kernel_space"]),
    ("occlum run\na.so: failed to map segment from shared object", "resource-limit", "", []),
    ("occlum run\n[Errno 12] Cannot allocate memory", "resource-limit", "", ["user_space_size"]),
    ("thread '<unnamed>' panicked at 'unwrap', deps/sefs/rcore-fs-unionfs/src/lib.rs:543:24",
     "resource-limit", "", ["not established"]),
    ("occlum-pal: Failed to create enclave with error code 0x2006: Invalid SGX device.",
     "no-sgx-device", "", ["SGX_MODE=SIM"]),
    ("AttributeError: /home/My ML Work/lib/libxgboost.so: undefined symbol: XGBuildInfo",
     "stale-library", "/home/My ML Work/lib/libxgboost.so", []),
    ("AttributeError: undefined symbol: XGBuildInfo", "stale-library", "", []),
    ("ImportError: /s/a.so: undefined symbol: _ZN3SslC1Ev", "undefined-symbol", "/s/a.so", []),
    ("/s/a.so: undefined symbol: _ZN1a4nameB5cxx11Ev", "cxx-string-abi", "/s/a.so", ["ABI=1 and"]),
    ("/s/a.so: undefined symbol: _ZNSt7__cxx1119basic_ostringstreamIcEC1Ev",
     "undefined-symbol", "/s/a.so", []),
    ("/a.so: undefined symbol: _ZSt28__throw_bad_array_new_lengthv, version GLIBCXX_3.4.29",
     "runtime-too-new", "/a.so", ["GCC 11.1"]),
    ("/a.so: symbol _ZTVNSt7__cxx1115basic_stringbufIcEE, version GLIBCXX_3.4.21 not defined in "
     "file libstdc++.so.6 with link time reference", "runtime-too-new", "/a.so", ["GCC 5.1"]),
    ("/a.so: symbol memcpy version GLIBC_2.14 not defined in file libc.so.6 with link time",
     "glibc-too-new", "/a.so", ["2.14"]),
    ("/a.so: undefined symbol: dlopen, version GLIBC_2.34", "glibc-too-new", "/a.so", ["2.34"]),
    ("libstdc++.so.6: version GLIBCXX_3.4.29 not found", "runtime-too-new", "", ["GCC 11.1"]),
    ("/lib64/libc.so.6: version GLIBC_2.28' not found (required by /a.so)",
     "glibc-too-new", "/a.so", ["2.28"]),
    ("libc.so.6: version `GLIBC_ABI_GNU2_TLS' not found (required by /a.so)",
     "glibc-too-new", "/a.so", ["GLIBC_ABI_GNU2_TLS"]),
    ("Error relocating /a.so: XXH64: symbol not found", "undefined-symbol", "/a.so", ["XXH64"]),
    ("Error relocating /a.so: fopen64: symbol not found", "wrong-libc", "/a.so", []),
    ("Error loading shared library ld-linux-x86-64.so.2: No such file or directory "
     "(needed by /a/b.so)", "wrong-libc", "/a/b.so", ["musllinux"]),
    ("OSError: /a/b.so: cannot open shared object file: Permission denied",
     "load-failed", "/a/b.so", ["permission"]),
    ("OSError: /a/b.so: file too short", "damaged-elf", "/a/b.so", []),
    ("ImportError: /c/_catboost.so: cannot restore segment prot after reloc: Permission denied",
     "text-relocations", "/c/_catboost.so", ["SELinux"]),
    ("process didn't exit successfully (signal 4: SIGILL)", "cpu-level", "", []),
    ("CalledProcessError: Command 'a' died with <Signals.SIGILL: 4>.", "cpu-level", "", []),
    ("Fatal Python error: Illegal instruction", "cpu-level", "", []),
    ("#  SIGILL (0x4) at pc=0x00007f3b, pid=1, tid=2", "cpu-level", "", []),
    ("distributed.nanny - INFO - Worker process 12 was killed by signal 4", "cpu-level", "", []),
    ("ld.lld: error: undefined symbol: backtrace", "glibc-only-source", "", []),
    ("io.cc:9:3: error: 'fopen64' was not declared in this scope", "glibc-only-source", "", []),
    ("io.cc:9:3: error: use of undeclared identifier 'fopen64'", "glibc-only-source", "", []),
    ("CMake Warning at a:1 (message):\n  x\nCMake Error at b:2 (message):\n  Could NOT find ZLIB",
     "build-setup", "", ["ZLIB"]),
    ("CMake Error at a:1 (find_package):\n"
     '  Could not find a package configuration file provided by "OpenSSL" with any',
     "build-setup", "", ["OpenSSL"]),
    ("#error -- unsupported GNU version! gcc 4.9 and up are not supported!",
     "cuda-host-compiler", "", ["4.9 or later"]),
    ("nvcc fatal   : Unsupported gpu architecture 'compute_21'",
     "gpu-architecture", "", ["CUDA 9 dropped it"]),
    ("cd build/a-occlum && g++ a.cc\nvirtual memory exhausted: Cannot allocate memory",
     "resource-limit", "", ["the compiler ran out", "-j"]),
    ("c++: fatal error: Killed signal terminated program cc1plus", "resource-limit", "", ["-j"]),
    ("clang++: error: unable to execute command: Killed", "resource-limit", "", ["-j"]),
    ("cc1plus: out of memory allocating 65536 bytes", "resource-limit", "", ["-j"]),
    ("OSError: [Errno 28] No space left on device", "resource-limit", "", ["cache prune"]),
    ("ar: libx.a: Disk quota exceeded", "resource-limit", "", ["disk is full"]),
    ("/bin/ld: cannot find -lfoo: No such file or directory",
     "build-setup", "", ["library foo ", *FOR_THE_TARGET]),
    ("ld.lld: error: unable to find library -l:libfoo.a", "build-setup", "", ["library libfoo.a "]),
    ("a.c:1:10: fatal error: gsl/gsl_sf.h: No such file or directory",
     "build-setup", "", ["gsl/gsl_sf.h", *FOR_THE_TARGET]),
    ("a.c:1:10: fatal error: 'Python.h' file not found", "build-setup", "", ["Python::Module"]),
    ("  Could not find Z_LIBRARY using the following names: z, zlib",
     "build-setup", "", ["find z ", *FOR_THE_TARGET]),
    ("CMake Error: The following variables are used in this project, but they are set to NOTFOUND.",
     "build-setup", "", FOR_THE_TARGET),
    ("  The following required packages were not found:", "build-setup", "", FOR_THE_TARGET),
    ("ImportError: /s/a.so: undefined symbol: _ZN3geo4areaEi",
     "undefined-symbol", "/s/a.so", ["geo::area(int) (_ZN3geo4areaEi)"]),
]
# fmt: on


@pytest.mark.parametrize(("text", "cause", "file", "words"), CASES)
def test_each_text_gives_one_finding_with_what_it_says(text, cause, file, words):
    (found,) = explain_text(text)
    assert (found.rule, found.file) == (cause, file)
    assert [word for word in words if word not in f"{found.message} {found.fix} "] == []


@pytest.mark.parametrize("cause", sorted({cause for _, cause, _ in FAMILIES}))
def test_each_message_of_a_family_gives_its_cause_and_no_other(cause):
    def is_right(text, words):
        found = explain_text(text)
        said = " ".join(f"{each.file} {each.message} {each.fix}" for each in found)
        return [each.rule for each in found] == [cause] and all(word in said for word in words)

    wrong = [text for text, of, words in FAMILIES if of == cause and not is_right(text, words)]
    assert {text: explain_text(text) for text in wrong} == {}


TEXTS = [text for text, *_ in (*CASES, *FAMILIES)]
TEXTS.append("ld: skipping incompatible /lib/libz.so when searching for -lz")


def test_every_pattern_has_a_case_that_holds_its_clue():
    texts = [" ".join(cleaned(text).split()) for text in TEXTS]

    def is_covered(pattern, clue):
        return any(clue in text.lower() and pattern.regex.search(text) for text in texts)

    assert [clue for each in PATTERNS for clue in each.clues if not is_covered(each, clue)] == []


def causes(text):
    return [(each.rule, each.severity) for each in explain_text(text)]


def test_lines_that_are_wrapped_between_words_give_the_same_cause():
    def wrapped(text):
        lines = (textwrap.fill(line, 72, break_long_words=False) for line in text.split("\n"))
        return "\n".join(lines)

    assert [text for text in TEXTS if causes(wrapped(text)) != causes(text)] == []


def test_lines_that_a_terminal_has_cut_give_the_same_findings():
    def cut(text):
        return re.sub(r"(.{80})(?=.)", "\\1\n", text)

    assert [text for text in TEXTS if explain_text(cut(text)) != explain_text(text)] == []


def test_the_audit_and_explain_share_one_table():
    assert all(CAUSES[name] is rule for name, rule in RULES.items())
    assert {
        cause for pattern in PATTERNS for cause in (pattern.cause, *pattern.follows)
    } <= CAUSES.keys()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ZeroDivisionError: division by zero",
        "Segmentation fault (core dumped)",
        "KeyError: 'tcp://127.0.0.1:40243'",
        "OSError: [Errno 12] Cannot allocate memory",
        "-- Could NOT find Doxygen (missing: DOXYGEN_EXECUTABLE)",
        "could not find the answer",
        "ModuleNotFoundError: No module named 'requests'",
        "error: version v1_2 not found",
        "RuntimeWarning: numpy.dtype size changed, may indicate binary incompatibility",
        "Error relocating /a/b.so: PyErr_Occurred: symbol not found",
        "Run-time dependency mkl found: NO (tried pkgconfig)",
        "0000 DF *UND* 0000 (GLIBC_2.34) dlopen",
        'openat(AT_FDCWD, "/proc/self/statm", O_RDONLY) = 3',
        "java.lang.NullPointerException\n\tat com.example.Main.main(Main.java:3)",
        "\tat org.nd4j.linalg.factory.Nd4j.initWithBackend(Nd4j.java:5148)",
        "Could not load Loader: java.lang.UnsatisfiedLinkError: no jnijavacpp in java.library.path",
    ],
)
def test_what_is_unknown_or_harmless_gives_no_finding(text):
    assert explain_text(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "a.cc:3:5: error: 'foo' was not declared in this scope\nninja: build stopped",
        "a.c:3:1: error: expected ';'\na.c:4:1: warning: call of 'f' [-Wimplicit-int]",
        "gcc -Werror=format-security -c a.c\na.c:3:1: error: expected ';'",
        "a.s:3: Error: illegal instruction `foo'",
        'a.cc:12:3: error: expected\n   12 |     ythrow TSystemError() << "rusage failed"',
        "CMake Warning at a.cmake:3 (message):\n  Could NOT find Doxygen (missing: X)",
    ],
)
def test_an_ordinary_build_error_is_not_taken_for_another(text):
    assert explain_text(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "ERROR: ld.so: object '/a.so' from LD_PRELOAD cannot be preloaded "
        "(wrong ELF class: ELFCLASS32): ignored.",
        "W dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; "
        f"dlerror: libcudart.so.11.0: {NOT_OPENED}",
        "[Errno 2] No such file or directory: '/proc/4242/statm'\npsutil.NoSuchProcess: pid=4242",
    ],
)
def test_the_noise_of_a_healthy_machine_gives_no_finding(text):
    assert explain_text(text) == []


def test_the_root_cause_comes_before_its_consequences_and_before_warnings():
    findings = explain_text("""
        Warning: Versions of org.bytedeco:javacpp:1.5.7 and org.bytedeco:cuda:11.4-8.2-1.5.6 do not match.
        Caused by: org.nd4j.linalg.factory.Nd4jBackend$NoAvailableBackendException
        Caused by: java.lang.UnsatisfiedLinkError: no jnind4jcuda in java.library.path
        Caused by: /j/libjni.so: /lib64/libm.so.6: version `GLIBC_2.23' not found (required by /j/libnd4j.so)
    """)  # noqa: E501
    assert [(each.rule, each.severity) for each in findings] == [
        ("glibc-too-new", "error"),
        ("javacpp-mismatch", "warning"),
        ("broken-jar", "note"),
        ("broken-jar", "note"),
    ]
    assert "consequence of [glibc-too-new]" in findings[-1].message
    assert "buildkit build libnd4j --profile target.toml" in findings[0].fix


def test_a_library_that_the_linker_passed_over_matters_only_if_it_found_no_other():
    skipped = "ld: skipping incompatible /lib/libz.so when searching for -lz\n"
    assert causes(skipped) == []
    assert causes(skipped + "ld: cannot find -lz")[0] == ("wrong-cpu", "error")


def test_occlums_last_words_are_not_blamed_on_the_processor():
    text = "memory allocation of 8 bytes failed\n/opt/occlum/bin: line 472: Illegal instruction"
    assert [each.severity for each in explain_text(text)] == ["error", "note"]


def test_only_the_newest_version_that_a_file_lacks_is_given():
    line = "libc.so.6: version `GLIBC_2.{}' not found (required by a.so)\n"
    (found,) = explain_text("".join(map(line.format, (9, 34, 33))))
    assert "2.34" in found.message


def test_a_name_from_the_log_stays_one_word_in_a_command():
    (found,) = explain_text("Error relocating /a b/$(reboot).so: frob: symbol not found")
    assert found.fix == "run buildkit audit '/a b/$(reboot).so'"


@pytest.mark.parametrize(("version", "gcc"), [("7.0.0", "7"), ("4.8.0", "4.8"), ("..", None)])
def test_libgcc_names_its_versions_after_the_release(version, gcc):
    assert oldest_gcc("GCC", version) == gcc


def test_the_manual_lists_each_cause_beyond_the_audits():
    page = (Path(__file__).parents[2] / "docs/reference/diagnosis.md").read_text()
    manual = page.partition("## Further causes")[2]
    listed = re.findall(r"(?m)^\| `([a-z-]+)` \| (\w+) \| (.+) \|$", manual)
    assert listed == [(n, r.severity, r.cause) for n, r in CAUSES.items() if n not in RULES]
