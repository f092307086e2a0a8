"""What the dynamic loaders of glibc and musl, and the processor, complain of."""

import re

from buildkit.explain.releases import oldest_gcc
from buildkit.explain.sign import PATH, Facts, Sign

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
    "undefined-symbol",
    "wrong-cpu",
    "wrong-libc",
)
"""The causes that stop a library from loading."""

_FOR_THIS_MACHINE = (
    "run buildkit probe > target.toml on that machine, "
    "then buildkit wheel SOURCE --profile target.toml"
)
_IN = rf"(?:(?P<file>{PATH}): )?"
_PROVIDER = rf"(?:(?P<library>{PATH}): )?"
_REQUIRED_BY = r"' not found(?: \(required by (?P<file>[^)\n]+)\))?"
_NOT_OPENED = r": cannot open shared object file"
_CUDA_LIBRARY = r"libcu(?:dart|blas|blasLt|solver|sparse|rand|fft|dnn)\.so"
_C_API = r"(?-i:XG[A-Z]|LGBM_)"
_STRING = r"(?-i:_Z\w*(?:Ss|St7__cxx11|B5cxx11))"
_GLIBC_ONLY = (
    r"(?:__\w+_chk|__is(?:nan|inf)[fl]?|__\w+_finite|backtrace\w*|\w+64|gnu_get_libc\w+)\b"
)


def _copy_in_use(facts: Facts) -> Facts:
    return {"copy": facts["library"] or "the copy that loads"}


def _runtime(facts: Facts) -> Facts:
    namespace = facts["namespace"].upper()
    gcc = oldest_gcc(namespace, facts["version"])
    from_conda = re.search(r"conda|mamba|miniforge|/envs/", facts["library"])
    package = {"GCC": "libgcc", "GOMP": "libgomp"}.get(namespace, "libstdcxx")
    newer = f"GCC {gcc} or later" if gcc else "a newer GCC"
    return _copy_in_use(facts) | {
        "needed": f"{namespace}_{facts['version']}" + (f", first in GCC {gcc}" if gcc else ""),
        "upgrade": f"run conda install -c conda-forge {package} in that environment"
        if from_conda
        else f"put the runtime libraries of {newer} on LD_LIBRARY_PATH",
    }


def _cuda_release(facts: Facts) -> Facts:
    """Only the runtime's own soname tells the release; `.11.0` stands for all of CUDA 11."""
    runtime = re.fullmatch(r"libcudart\.so\.(\d{1,2})(\.\d+)?[\d.]*", facts["library"])
    if not runtime:
        return {"release": "CUDA"}
    return {"release": f"CUDA {runtime[1]}{(runtime[2] or '') if int(runtime[1]) < 11 else ''}"}


def _string_abi(facts: Facts) -> Facts:
    is_new = "cxx11" in facts["symbol"]
    return {"own": str(int(is_new)), "other": str(int(not is_new))}


SIGNS = (
    Sign(
        "glibc-too-new",
        "glibc_",
        rf"{_PROVIDER}version 'GLIBC_(?P<version>\d[\d.]*){_REQUIRED_BY}",
        "needs glibc {version}, and {copy} is older",
        _FOR_THIS_MACHINE + "; never replace the system's glibc",
        derive=_copy_in_use,
    ),
    Sign(
        "glibc-too-new",
        "glibc_",
        rf"version 'GLIBC_ABI_DT_RELR{_REQUIRED_BY}",
        "has packed relocations (DT_RELR), which need glibc 2.36",
        "relink with -Wl,-z,nopack-relative-relocs",
    ),
    Sign(
        "runtime-too-new",
        " not found",
        rf"{_PROVIDER}version '(?P<namespace>GLIBCXX|CXXABI|GCC|GOMP)_(?P<version>\d[\d.]*)"
        + _REQUIRED_BY,
        "needs {needed}; {copy} is older",
        "{upgrade}; or " + _FOR_THIS_MACHINE,
        derive=_runtime,
    ),
    Sign(
        "missing-library",
        "cannot open shared",
        rf"(?P<library>{_CUDA_LIBRARY}[\d.]*){_NOT_OPENED}",
        "{library}, a part of {release}, is not on the loader's path",
        "put the libraries of {release} on LD_LIBRARY_PATH; in Java, or add "
        "org.bytedeco:cuda-platform-redist",
        derive=_cuda_release,
    ),
    Sign(
        "driver-library",
        "cannot open shared",
        rf"(?P<library>lib(?:cuda|nvidia-ml)\.so[\d.]*){_NOT_OPENED}",
        "{library} is a part of NVIDIA's driver, which this machine or container lacks",
        "run on a node with a GPU (in Docker, with --gpus all), or use a build for the CPU",
        severity="error",
    ),
    Sign(
        "missing-library",
        "cannot open shared",
        rf"(?P<library>libgomp\.so[\d.]*){_NOT_OPENED}",
        "{library}, GCC's OpenMP runtime, is neither bundled nor installed",
        "install it (apt install libgomp1, dnf install libgomp), or run buildkit repair WHEEL",
    ),
    Sign(
        "missing-library",
        "cannot open shared",
        rf"(?:(?P<file>/[^\s':]+): )?(?!{_CUDA_LIBRARY}|lib(?:cuda|nvidia-ml|gomp)\.so)"
        rf"(?P<library>{PATH}){_NOT_OPENED}",
        "the loader cannot find {library}",
        "install {library}; if the wheel bundles it, buildkit audit WHEEL shows why it is "
        "out of reach",
    ),
    Sign(
        "missing-library",
        "error loading shared library",
        rf"Error loading shared library (?P<library>{PATH}): No such file or directory"
        r"(?: \(needed by (?P<file>[^)\n]+)\))?",
        "musl's loader cannot find {library}",
        "install {library}; if that is a part of glibc, use a musllinux wheel instead",
    ),
    Sign(
        "wrong-libc",
        "symbol not found",
        rf"Error relocating (?P<file>[^:\n]+): {_GLIBC_ONLY}: symbol not found",
        "is built for glibc, and this machine has musl",
        "use a musllinux wheel, or an image with glibc; renaming a wheel does not convert it",
    ),
    Sign(
        "undefined-symbol",
        "symbol not found",
        rf"Error relocating (?P<file>[^:\n]+): (?!{_GLIBC_ONLY}|_?Py)(?P<symbol>\w+): symbol not",
        "uses {symbol}, which neither musl nor another loaded library provides",
        "run buildkit audit {file}",
        follows=("wrong-libc", "missing-library"),
    ),
    Sign(
        "stale-library",
        "undefined symbol",
        rf"{_IN}undefined symbol: (?P<symbol>{_C_API}\w+)",
        "lacks {symbol}, so it is from another release than the Python package that loaded it",
    ),
    Sign(
        "cxx-string-abi",
        "undefined symbol",
        rf"{_IN}undefined symbol: (?={_STRING})(?P<symbol>\w+)",
        "was compiled with _GLIBCXX_USE_CXX11_ABI={own} and uses {symbol}; the library that "
        "should provide it has the other ABI, or is another release",
        "rebuild it against the installed library, with -D_GLIBCXX_USE_CXX11_ABI={other} if "
        "that is the library's setting",
        derive=_string_abi,
    ),
    Sign(
        "undefined-symbol",
        "undefined symbol",
        rf"(?P<file>{PATH})(?<!error): undefined symbol: (?!{_C_API}|{_STRING})(?P<symbol>\w+)",
        "{symbol} is in none of the loaded libraries",
        "run buildkit audit {file}, and rebuild it against the libraries that are installed",
    ),
    Sign(
        "executable-stack",
        "cannot enable executable stack",
        rf"{_IN}cannot enable executable stack",
        "the library asks for an executable stack, which glibc 2.41 and SELinux refuse",
        "run buildkit repair WHEEL, or relink with -Wl,-z,noexecstack",
    ),
    Sign(
        "static-tls",
        "static tls block",
        rf"{_IN}cannot allocate memory in static TLS block",
        "libraries that were loaded earlier have used up the reserve for static TLS",
        "import it before other packages, or name the library in LD_PRELOAD",
    ),
    Sign(
        "static-tls",
        "initial-exec tls resolves",
        rf"initial-exec TLS resolves to dynamic definition(?: in (?P<file>{PATH}))?",
        "the library uses initial-exec TLS, which musl cannot dlopen",
    ),
    Sign(
        "page-size",
        "elf load command",
        rf"{_IN}ELF load command alignment not page-aligned",
        "its segments are aligned for smaller pages than this kernel's",
    ),
    Sign(
        "misaligned-segment",
        "elf load command",
        rf"{_IN}ELF load command address/offset not (?:properly |page-)aligned",
        "a segment's address and offset disagree, as after patchelf 0.18, or strip after patchelf",
    ),
    Sign(
        "damaged-elf",
        "invalid elf header",
        rf"{_IN}invalid ELF header",
        "is not a Linux library: it is damaged, or for another system",
    ),
    Sign(
        "wrong-cpu",
        "wrong elf class",
        rf"{_IN}wrong ELF class: ELFCLASS(?P<bits>32|64)",
        "is a {bits}-bit library, and the process is not",
    ),
    Sign(
        "cpu-level",
        "cpu isa level",
        rf"{_IN}CPU ISA level is lower than required",
        "needs instructions that this processor lacks",
        _FOR_THIS_MACHINE,
    ),
    Sign(
        "cpu-level",
        "illegal instruction",
        r"Illegal instruction",
        "an illegal instruction stopped the program, as when it is built for a newer processor",
        _FOR_THIS_MACHINE,
        follows=("resource-limit",),  # Occlum ends in this way after a panic
    ),
)
