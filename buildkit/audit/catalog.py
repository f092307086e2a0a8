"""Every rule, with the cause and the cure of what it finds."""

from dataclasses import dataclass
from typing import Literal, get_args

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    """The usual one. A finding has another where the evidence is stronger or weaker."""
    cause: str
    cure: str


_REBUILD = "rebuild with a --profile for the target"
_REPAIR = "run buildkit repair on the wheel"
_FOR_THE_GPU = "rebuild with --compute set to the capability that buildkit probe shows"

RULES = {
    rule.name: rule
    for rule in (
        Rule(
            "damaged-elf",
            "error",
            "An ELF file is cut short or malformed.",
            "build or download it again",
        ),
        Rule("wrong-cpu", "error", "A binary is for another processor.", _REBUILD),
        Rule("wrong-libc", "error", "A binary is linked to another C library.", _REBUILD),
        Rule(
            "wrong-system",
            "error",
            "The only copy of a library or module is for macOS or Windows.",
            "use a build for Linux",
        ),
        Rule(
            "lfs-pointer",
            "error",
            "A file is a Git LFS pointer in place of its content.",
            "run git lfs pull in the checkout, and pack it again",
        ),
        Rule(
            "no-binary",
            "warning",
            "A wheel is tagged for a platform, but holds no native code.",
            "pack the files that were built, or tag it py3-none-any if it is pure Python",
        ),
        Rule(
            "not-executable",
            "warning",
            "A program is packed without its run bit.",
            _REPAIR,
        ),
        Rule(
            "cpu-level",
            "error",
            "A binary needs instructions that the target may lack.",
            "rebuild with a lower -march",
        ),
        Rule(
            "glibc-too-new",
            "error",
            "A binary needs a symbol version that the target's glibc lacks.",
            _REBUILD,
        ),
        Rule(
            "runtime-too-new",
            "error",
            "A binary needs a newer libstdc++, libgcc, libatomic or zlib than the target's.",
            _REBUILD,
        ),
        Rule(
            "private-version",
            "error",
            "A binary uses a library's private symbols, which change with each build of it.",
            "rebuild without those symbols, and do not bundle parts of libc",
        ),
        Rule(
            "bundled-too-old",
            "error",
            "The bundled copy of a library lacks a version that is asked of it.",
            "bundle the copy that the binary was linked against",
        ),
        Rule(
            "stale-version-need",
            "error",
            "A binary's version table names a library that it no longer needs.",
            "relink it, or redo the edit with patchelf --replace-needed, which changes both",
        ),
        Rule(
            "missing-interpreter",
            "error",
            "A program names a dynamic loader that the target lacks.",
            _REPAIR,
        ),
        Rule(
            "not-pie",
            "error",
            "The target starts only position-independent programs that have an interpreter.",
            "relink with -fPIE -pie, and without -static or -static-pie",
        ),
        Rule(
            "moved-headers",
            "warning",
            "The target expects program headers straight after the file header.",
            "set the interpreter and rpath when linking, not with an ELF editor",
        ),
        Rule(
            "missing-library",
            "error",
            "A needed library is neither bundled, declared nor on the target.",
            _REPAIR,
        ),
        Rule(
            "unreachable-library",
            "error",
            "A needed library is bundled, but the loader does not look there.",
            _REPAIR,
        ),
        Rule(
            "seldom-installed",
            "note",
            "A binary needs a library that the tag allows, but that slim or recent systems lack.",
            "install the library on the target",
        ),
        Rule(
            "driver-library",
            "warning",
            "A binary loads only where the GPU driver is installed.",
            "open the driver with dlopen, or pass --provided with its name",
        ),
        Rule(
            "optional-dependency",
            "warning",
            "A binary loads only if the wheel is installed with an extra.",
            "install that extra, or make the dependency a required one",
        ),
        Rule(
            "libpython",
            "warning",
            "A binary needs libpython, which many Pythons do not have.",
            "link to CMake's Python::Module, not Python::Python",
        ),
        Rule(
            "relative-rpath",
            "warning",
            "A binary looks for libraries in the working directory.",
            _REPAIR,
        ),
        Rule(
            "absolute-rpath",
            "warning",
            "A folder of the build machine is still in the search path.",
            _REPAIR,
        ),
        Rule(
            "undefined-symbol",
            "error",
            "No library in reach provides a symbol.",
            "link the library that defines it; -Wl,-z,defs shows this when linking",
        ),
        Rule(
            "cxx-string-abi",
            "error",
            "A caller and its library use different ABIs for std::string.",
            "compile both with the same -D_GLIBCXX_USE_CXX11_ABI",
        ),
        Rule(
            "ctypes-symbol",
            "error",
            "Python code calls a function that its library does not export.",
            "delete the stale library, and build it from the same source as the Python code",
        ),
        Rule(
            "init-function",
            "error",
            "An extension module lacks the init function that its file name calls for.",
            "give the file and the module in its source the same name",
        ),
        Rule(
            "module-suffix",
            "error",
            "An extension module is named for another Python, processor or libc.",
            "build it with the Python that it is meant for",
        ),
        Rule(
            "python-abi",
            "error",
            "An extension module uses a symbol that its Python does not have.",
            "compile it for that version of Python",
        ),
        Rule(
            "numpy-abi",
            "error",
            "A module was compiled for another release of NumPy.",
            "upgrade the package that fails, or require 'numpy<2' if it is from before NumPy 2; "
            "a module that is built against NumPy 2 works with both",
        ),
        Rule(
            "unstable-abi",
            "warning",
            "A module in an abi3 wheel goes beyond the stable ABI that its tag names.",
            "define Py_LIMITED_API as the oldest Python in the wheel's tag, or raise that tag",
        ),
        Rule(
            "executable-stack",
            "error",
            "A library asks for an executable stack, which glibc 2.41 and later refuse.",
            "relink with -Wl,-z,noexecstack",
        ),
        Rule(
            "dlopen-refused",
            "error",
            "A library is linked in a way that glibc's dlopen refuses.",
            "relink with -shared, and without -pie or -Wl,-z,nodlopen",
        ),
        Rule(
            "static-tls",
            "error",
            "A library takes room in the small reserve for static thread-local storage.",
            "recompile with -ftls-model=global-dynamic",
        ),
        Rule(
            "misaligned-segment",
            "error",
            "A segment's address and offset disagree.",
            "relink, and do not edit the file with patchelf 0.18",
        ),
        Rule(
            "page-size",
            "error",
            "A binary cannot load on kernels with 64 KiB pages.",
            "relink with -Wl,-z,max-page-size=65536",
        ),
        Rule(
            "text-relocations",
            "warning",
            "The loader must write to code, which SELinux and other hardening forbid.",
            "compile everything, assembly too, as position-independent code",
        ),
        Rule(
            "packed-relocations",
            "warning",
            "musl before 1.2.4 ignores DT_RELR, and then crashes.",
            "relink with -Wl,-z,nopack-relative-relocs",
        ),
        Rule(
            "openmp-runtimes",
            "warning",
            "Several OpenMP runtimes would share a process.",
            "build against one runtime, or use the libraries in separate processes",
        ),
        Rule(
            "soname-clash",
            "warning",
            "Different libraries of one name would share a process.",
            "give each copy a soname of its own, link it statically, or use separate processes",
        ),
        Rule(
            "file-clash",
            "error",
            "Two wheels install different files under one name.",
            "install only one of the two, or releases of them that do not overlap",
        ),
        Rule(
            "fast-math",
            "warning",
            "Loading a library changes the floating-point results of the whole process.",
            "link without -ffast-math, -Ofast and -funsafe-math-optimizations",
        ),
        Rule(
            "missing-path",
            "warning",
            "A binary names paths under /proc or /sys that the target lacks.",
            "see whether it copes, with buildkit test",
        ),
        Rule(
            "missing-syscall",
            "warning",
            "A binary imports calls that the target does not implement.",
            "see whether it copes, with buildkit test",
        ),
        Rule(
            "no-gpu-code",
            "error",
            "A binary has neither machine code nor PTX for the GPU.",
            _FOR_THE_GPU,
        ),
        Rule(
            "ptx-only",
            "warning",
            "A binary has only PTX for the GPU, which the driver must compile.",
            _FOR_THE_GPU,
        ),
        Rule(
            "partial-gpu-code",
            "note",
            "Some of a binary's kernels have no code for the GPU.",
            "if they are used there, rebuild them, and any static library, for that GPU",
        ),
        Rule(
            "unreadable-gpu-code",
            "warning",
            "A binary's GPU code is damaged, or in an unknown format.",
            "build or download it again; if cuobjdump can read it, upgrade buildkit",
        ),
        Rule(
            "driver-too-old",
            "error",
            "NVIDIA's driver is older than the CUDA toolkit that built a binary.",
            "upgrade the driver, or rebuild with an older --cuda; a --profile from buildkit probe "
            "picks one that fits",
        ),
        Rule(
            "javacpp-mismatch",
            "warning",
            "JavaCPP and one of its presets come from different releases.",
            "use presets whose version ends in JavaCPP's own",
        ),
        Rule(
            "missing-classifier",
            "error",
            "The class path has ND4J's classes without their native libraries.",
            "also depend on the artifact with the platform's <classifier>",
        ),
        Rule(
            "missing-classes",
            "error",
            "The class path has ND4J's native libraries without their classes.",
            "also depend on the artifact with no <classifier>",
        ),
        Rule(
            "backend-service",
            "error",
            "ND4J's list of backends is missing, was not merged, or names an absent class.",
            "add ServicesResourceTransformer to maven-shade-plugin",
        ),
        Rule(
            "backend-properties",
            "error",
            "An ND4J backend's properties are missing, incomplete, or name absent classes.",
            "keep the backend's own properties, and neither minimise nor relocate org.nd4j",
        ),
        Rule(
            "wrong-tag",
            "error",
            "A wheel's tag contradicts its contents, its WHEEL file or the target.",
            _REPAIR,
        ),
        Rule(
            "wrong-metadata",
            "error",
            "METADATA has another name or version than the wheel's file name.",
            "restore the file's name, or set the name and version in the source and build it again",
        ),
        Rule(
            "wrong-record",
            "error",
            "RECORD does not describe the files in the wheel.",
            "download the wheel again; if it was edited on purpose, run buildkit repair on it",
        ),
        Rule(
            "not-examined",
            "note",
            "Part of the input is outside what the audit judges.",
            "test it on its own platform",
        ),
    )
}
