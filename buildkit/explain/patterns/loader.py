"""What the dynamic loaders of glibc and musl, and the processor, complain of."""

import re

from buildkit.explain.pattern import IN_FILE, PATH, ErrorPattern, Facts

LOAD_FAILURES = (
    "cxx-string-abi",
    "damaged-elf",
    "driver-library",
    "executable-stack",
    "glibc-too-new",
    "misaligned-segment",
    "missing-library",
    "page-size",
    "runtime-too-new",
    "stale-library",
    "static-tls",
    "text-relocations",
    "undefined-symbol",
    "wrong-cpu",
    "wrong-libc",
)
"""The causes that stop a library from loading."""

FOR_THIS_MACHINE = (
    "run buildkit probe > target.toml on that machine, "
    "then buildkit wheel SOURCE --profile target.toml"
)
BUILT_FOR_GLIBC = "is built for glibc, and this machine has musl"
USE_MUSL = "use a musllinux wheel, or an image with glibc; renaming a wheel does not convert it"
_NOT_OPENED = r": cannot open shared object file(?!: Permission denied)"
_NEEDED_BY = rf"(?:(?=/)(?P<file>{PATH}): )?"
_NOT_ON_MUSL = r": No such file or directory(?: \(needed by (?P<file>[^)\n]+)\))?"
_CUDA_LIBRARY = r"libcu(?:dart|blas|blasLt|solver|sparse|rand|fft|dnn)\.so"
_MUSL = r"libc\.(?:musl-\w+\.so\.1|so)"
_NEEDS_MUSL = "a binary is linked for musl: it needs "
_USE_GLIBC = "use a manylinux wheel; buildkit audit WHEEL shows whether its tag is true"


def _cuda_release(facts: Facts) -> Facts:
    """Only the runtime's own soname tells the release; `.11.0` stands for all of CUDA 11."""
    runtime = re.fullmatch(r"libcudart\.so\.(\d{1,2})(\.\d+)?[\d.]*", facts["library"])
    if not runtime:
        return {"release": "CUDA"}
    return {"release": f"CUDA {runtime[1]}{(runtime[2] or '') if int(runtime[1]) < 11 else ''}"}


PATTERNS = (
    ErrorPattern(
        "missing-library",
        rf"{_NEEDED_BY}(?P<library>{_CUDA_LIBRARY}[\d.]*){_NOT_OPENED}",
        "{library}, a part of {release}, is not on the loader's path",
        "put the libraries of {release} on LD_LIBRARY_PATH; in Java, or add "
        "org.bytedeco:cuda-platform-redist",
        derive=_cuda_release,
    ),
    ErrorPattern(
        "driver-library",
        rf"{_NEEDED_BY}(?P<library>lib(?:cuda|nvidia-ml)\.so[\d.]*){_NOT_OPENED}",
        "{library} is a part of NVIDIA's driver, which this machine or container lacks",
        "run on a node with a GPU (in Docker, with --gpus all), or use a build for the CPU",
    ),
    ErrorPattern(
        "missing-library",
        rf"{_NEEDED_BY}(?P<library>libgomp\.so[\d.]*){_NOT_OPENED}",
        "{library}, GCC's OpenMP runtime, is neither bundled nor installed",
        "install it (apt install libgomp1, dnf install libgomp), or run buildkit repair WHEEL",
    ),
    ErrorPattern(
        "missing-library",
        rf"{_NEEDED_BY}(?!{_CUDA_LIBRARY}|{_MUSL}:|lib(?:cuda|nvidia-ml|gomp)\.so)"
        rf"(?P<library>{PATH}){_NOT_OPENED}",
        "the loader cannot find {library}",
        "install {library}; if the wheel bundles it, buildkit audit WHEEL shows why it is "
        "out of reach",
    ),
    ErrorPattern(
        "missing-library",
        rf"Error loading shared library (?!ld-linux)(?P<library>{PATH}){_NOT_ON_MUSL}",
        "musl's loader cannot find {library}",
        "install {library}; if that is a part of glibc, use a musllinux wheel instead",
    ),
    ErrorPattern(
        "wrong-libc",
        rf"Error loading shared library ld-linux[\w.-]+{_NOT_ON_MUSL}",
        BUILT_FOR_GLIBC,
        USE_MUSL,
    ),
    ErrorPattern(
        "load-failed",
        rf"(?P<file>{PATH}): cannot open shared object file: Permission denied",
        "may not be read by this user",
        "check the permissions of {file} and of the folders above it",
    ),
    ErrorPattern(
        "text-relocations",
        rf"{IN_FILE}cannot restore segment prot after reloc",
        "has text relocations, which SELinux forbids here",
    ),
    ErrorPattern(
        "damaged-elf",
        rf"(?P<file>{PATH}): file too short",
        "is empty or cut short, as after a full disk or a link that was copied as text",
        "install it again",
        when=lambda facts: ".so" in facts["file"],
    ),
    ErrorPattern(
        "executable-stack",
        rf"{IN_FILE}cannot enable executable stack",
        "the library asks for an executable stack, which glibc 2.41 and SELinux refuse",
        "run buildkit repair WHEEL, or relink with -Wl,-z,noexecstack",
    ),
    ErrorPattern(
        "static-tls",
        rf"{IN_FILE}cannot allocate memory in static TLS block",
        "libraries that were loaded earlier have used up the reserve for static TLS",
        "import it before other packages, or name the library in LD_PRELOAD",
    ),
    ErrorPattern(
        "static-tls",
        rf"initial-exec TLS resolves to dynamic definition(?: in (?P<file>{PATH}))?",
        "the library uses initial-exec TLS, which musl cannot dlopen",
    ),
    ErrorPattern(
        "page-size",
        rf"{IN_FILE}ELF load command alignment not page-aligned",
        "its segments are aligned for smaller pages than this kernel's",
    ),
    ErrorPattern(
        "misaligned-segment",
        rf"{IN_FILE}ELF load command address/offset not (?:properly |page-)aligned",
        "a segment's address and offset disagree, as after patchelf 0.18, or strip after patchelf",
    ),
    ErrorPattern(
        "damaged-elf",
        rf"{IN_FILE}(?<!/libc\.so: )invalid ELF header",
        "is not a Linux library: it is damaged, or for another system",
    ),
    ErrorPattern(
        "wrong-libc",
        r"/libc\.so: invalid ELF header",
        _NEEDS_MUSL + "libc.so, which with glibc is only a linker script",
        _USE_GLIBC,
    ),
    ErrorPattern(
        "wrong-libc",
        rf"(?<![\w.-])(?P<library>{_MUSL}){_NOT_OPENED}",
        _NEEDS_MUSL + "{library}, and this machine has glibc",
        _USE_GLIBC,
    ),
    ErrorPattern(
        "missing-interpreter",
        rf"(?P<file>{PATH}): cannot execute: required file not found",
        "names a loader or interpreter that this machine lacks, as a program for musl does",
        "buildkit audit {file} --profile host shows a binary's loader",
    ),
    ErrorPattern(
        "wrong-cpu",
        rf"{IN_FILE}wrong ELF class: ELFCLASS(?P<bits>32|64)",
        "is a {bits}-bit library, and the process is not",
    ),
    ErrorPattern(
        "cpu-level",
        rf"{IN_FILE}CPU ISA level is lower than required",
        "needs instructions that this processor lacks",
        FOR_THIS_MACHINE,
    ),
    ErrorPattern(
        "cpu-level",
        # An assembler or a crashing compiler says so too.
        r"(?<!: error: )(?<!compiler error: )Illegal instruction|killed by signal 4\b"
        r"|SIGILL ?\((?:0x4|-4)\)|signal 4: SIGILL|died with <Signals\.SIGILL",
        "an illegal instruction stopped the program, as when it is built for a newer processor",
        FOR_THIS_MACHINE,
        follows=("resource-limit",),  # Occlum ends in this way after a panic
    ),
)
