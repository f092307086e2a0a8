"""What the dynamic loaders of glibc and musl, and the processor, complain of."""

import re

from buildkit.audit.libc_symbols import SPLIT_OFF
from buildkit.explain.pattern import FILE, IN_FILE, PATH, ErrorPattern, Facts

LOAD_FAILURES = (
    "cxx-string-abi",
    "damaged-elf",
    "dlopen-refused",
    "driver-library",
    "executable-stack",
    "glibc-too-new",
    "init-function",
    "library-too-old",
    "misaligned-segment",
    "missing-library",
    "noexec-mount",
    "numpy-abi",
    "page-size",
    "python-abi",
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
_NOT_OPENED = r": cannot open shared object file(?!: (?:Permission denied|Too many open))"
_NEEDED_BY = rf"(?:(?=/)(?P<file>{PATH}): )?"
_NOT_ON_MUSL = r": No such file or directory(?: \(needed by (?P<file>[^)]{1,400})\))?"
_CUDA_LIBRARY = r"libcu(?:dart|blas|blasLt|solver|sparse|rand|fft|dnn\w*|pti|sparseLt)\.so"
_MUSL = r"libc\.(?:musl-\w+\.so\.1|so)"
_OF_GLIBC = r"(?:ld-linux|lib(?:resolv|nsl|mvec|anl)\.so)"
_LOADER = r"/lib\w*/ld-[\w.-]+"
_NOT_MAPPED = "failed to map segment from shared object"
_MALFORMED = (
    "ELF file's phentsize not the expected size",
    "ELF file version (?:ident )?does not match",
    "object file has no (?:loadable segments|dynamic section)",
    "nonzero padding in e_ident",
    r"unsupported version \d+ of Ver(?:need|def) record",
    "unexpected (?:PLT )?reloc type",
)
_NEEDS_MUSL = "a binary is linked for musl: it needs "
_USE_GLIBC = "use a manylinux wheel; buildkit audit WHEEL shows whether its tag is true"
_MODULE_SUFFIX = re.compile(r"\.(?:abi3t?|(?:cpython-|pypy|graalpy)[\w-]+)\.so$")
_TAKEN_FOR_ABSENT = (
    "is built for another processor: it was found, but glibc calls such a file absent"
)
_FOR_THIS_PROCESSOR = (
    "install it for the processor that uname -m names, as with pip's or Docker's --platform; "
    "buildkit audit {file} shows its own"
)
_PACKAGES = {
    r"libGL\.": "apt install libgl1, dnf install mesa-libGL; OpenCV has a -headless wheel",
    r"libg(lib|thread)-2": "apt install libglib2.0-0, dnf install glib2",
    r"libstdc\+\+|libgcc_s": "apt install libstdc++6, apk add libstdc++",
    r"libgomp": "apk add libgomp",
    r"libatomic": "apt install libatomic1, dnf install libatomic",
    r"libgfortran\.so\.5": "apt install libgfortran5, dnf install libgfortran",
    **{f"{re.escape(name)}$": how for name, how in SPLIT_OFF.items()},
    r"libOpenCL": "apt install ocl-icd-libopencl1, dnf install ocl-icd",
    r"lib(torch|c10)": "it comes with PyTorch, so import torch first",
}


def _package(facts: Facts) -> Facts:
    known = (how for name, how in _PACKAGES.items() if re.match(name, facts["library"]))
    or_else = (
        "; if that file exists, it is for another processor" if "/" in facts["library"] else ""
    )
    return {"how": next((f" ({how})" for how in known), ""), "or_else": or_else}


def _is_tagged_module(facts: Facts) -> bool:
    """Whether the file has a module's suffix. A bare lib*.so name is another binary's need."""
    is_needed = "/" not in facts["file"] and facts["file"].startswith("lib")
    return bool(_MODULE_SUFFIX.search(facts["file"])) and not is_needed


def _is_untagged_module(facts: Facts) -> bool:
    """Whether the file of an ImportError is a module's path, such as /app/cv2/cv2.so."""
    return bool(re.search(r"/(?!lib)\w+\.so$", facts["file"]))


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
        rf"{_NEEDED_BY}(?P<library>libpython\d[\w.]*){_NOT_OPENED}",
        "{library} is not on the loader's path: a binary is linked to it, and this Python is "
        "another version, is linked statically, or lies in an unusual place",
        "link modules without libpython (CMake's Python::Module, PyO3's extension-module); "
        "for a program, put that Python's lib folder on LD_LIBRARY_PATH",
    ),
    ErrorPattern(
        "wrong-cpu",
        rf"(?<!OSError: )(?P<file>{PATH}){_NOT_OPENED}",  # ctypes opens files without looking
        _TAKEN_FOR_ABSENT,
        _FOR_THIS_PROCESSOR,
        when=_is_tagged_module,
    ),
    ErrorPattern(
        "wrong-cpu",
        rf"ImportError(?:: |\(')(?P<file>{PATH}){_NOT_OPENED}",
        _TAKEN_FOR_ABSENT,
        _FOR_THIS_PROCESSOR,
        when=_is_untagged_module,
    ),
    ErrorPattern(
        "wrong-cpu",  # the JVM names a file that it has found, and then quotes the loader
        rf"(?=/)(?P<file>{PATH}): (?P=file){_NOT_OPENED}(?!: No such file or directory \(Possible)",
        _TAKEN_FOR_ABSENT,
        _FOR_THIS_PROCESSOR,
    ),
    ErrorPattern(
        "missing-library",
        rf"{_NEEDED_BY}(?P<library>{PATH}){_NOT_OPENED}",
        "the loader cannot find {library}{or_else}",
        "install {library}{how}; if the wheel bundles it, buildkit audit WHEEL shows why it is "
        "out of reach",
        is_fallback=True,
        derive=_package,
    ),
    ErrorPattern(
        "missing-library",
        rf"Error loading shared library (?!{_OF_GLIBC})(?P<library>{PATH}){_NOT_ON_MUSL}",
        "musl's loader cannot find {library}",
        "install {library}{how}; if that is a part of glibc, use a musllinux wheel instead",
        derive=_package,
    ),
    ErrorPattern(
        "wrong-libc",
        rf"Error loading shared library {_OF_GLIBC}[\w.-]+{_NOT_ON_MUSL}",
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
        rf"{IN_FILE}invalid ELF header",
        "is not a Linux library: it is for another system, as when packages are installed on a "
        "Mac and copied, or it is damaged, or a Git LFS pointer",
        "install it on Linux, or with pip's --platform; buildkit audit says what the file is",
        is_fallback=True,
    ),
    *(
        ErrorPattern(
            "damaged-elf",
            IN_FILE + text,
            "is damaged, as when Maven's resource filtering or git treats a binary as text, or "
            "strip or patchelf edits it badly",
            "copy it again as a binary; in Maven, list so under nonFilteredFileExtensions",
        )
        for text in _MALFORMED
    ),
    ErrorPattern(
        "damaged-elf",
        r"Inconsistency detected by ld\.so: dl-version\.c",
        "a binary's version table names a library that it no longer needs, as after patchelf "
        "has removed or renamed one",
        "relink it; buildkit audit names the file",
    ),
    ErrorPattern(
        "wrong-cpu",
        rf"{IN_FILE}ELF file (?:data encoding not \w+-endian|OS ABI invalid|ABI version invalid)",
        "is built for another processor or operating system, or for a newer glibc's loader",
        FOR_THIS_MACHINE,
    ),
    ErrorPattern(
        "wrong-cpu",
        rf"{IN_FILE}(?:cannot execute binary file: )?(?<!ENOEXEC \(#8, )Exec format error",
        "a binary is for another processor or system, or a script lacks its #! line",
        "use the build for the processor that uname -m names; buildkit audit shows a file's own",
        is_fallback=True,
    ),
    ErrorPattern(
        "wrong-cpu",
        rf"Error loading shared library {FILE}: Exec format error|: unsupported relocation type \d",
        "is for another processor, or uses a relocation that only glibc knows",
        "use the musllinux build for the processor that uname -m names",
    ),
    ErrorPattern(
        "dlopen-refused",
        rf"{IN_FILE}cannot dynamically load (?:position-independent )?executable"
        r"|shared object cannot be dlopen|only ET_DYN and ET_EXEC can be loaded",
        "is a program or an object file, or is marked nodlopen, so it cannot be loaded",
    ),
    ErrorPattern(
        "noexec-mount",
        rf"{IN_FILE}{_NOT_MAPPED}(?!: Cannot allocate)",
        "cannot be mapped as code: its folder is mounted noexec, as /tmp often is, or else "
        "SELinux or a memory limit forbids it",
        "unpack it elsewhere: set TMPDIR, or Java's -Djava.io.tmpdir, to a folder that findmnt -T "
        "shows without noexec; if it has none, check ulimit -v",
        unless="occlum",
    ),
    ErrorPattern(
        "resource-limit",
        rf"{IN_FILE}{_NOT_MAPPED}: Cannot allocate|cannot map zero-fill pages",
        "the process has no address space left for a library",
        "raise ulimit -v, or the job's memory limit",
        unless="occlum",
    ),
    ErrorPattern(
        "missing-interpreter",
        rf"(?P<library>{_LOADER}): bad ELF interpreter",
        "a program names the loader {library}, which this machine lacks",
        "use a build for this machine's libc and processor",
    ),
    ErrorPattern(
        "missing-interpreter",
        rf"qemu[\w-]*: Could not open '(?P<library>{_LOADER})'",
        "a program for another processor runs under qemu, which lacks its loader {library}",
        "use a build for the image's processor, or run Docker with the program's --platform",
    ),
    ErrorPattern(
        "static-tls",
        "cannot load any more object with static TLS",
        "an old glibc has run out of slots for libraries that use static TLS",
        "import the package that fails before the others, or name its library in LD_PRELOAD",
    ),
    ErrorPattern(
        "page-size",
        "Unsupported system page size",
        "jemalloc was configured for smaller pages than this kernel's",
        "rebuild it with --with-lg-page=16; for Rust, set JEMALLOC_SYS_WITH_LG_PAGE=16",
    ),
    ErrorPattern(
        "cpu-level",
        r"CPU does not support x86-64-v\d|compiled to use \w+ instructions, but"
        r"|was built with baseline optimizations|built using AVX instructions, which",
        "a library is built for a newer processor than this one, or than its virtual machine shows",
        FOR_THIS_MACHINE,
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
        r"|SIGILL ?\((?:0x4|-4)\)|signal:? 4[:,] SIGILL|died with <Signals\.SIGILL"
        r"|exit code:? 132\b",
        "an illegal instruction stopped the program, as when it is built for a newer processor",
        FOR_THIS_MACHINE,
        follows=("resource-limit",),  # Occlum ends in this way after a panic
    ),
)
