"""Check that a compiled wheel has what was asked for, and nothing of the build machine.

A project may go on without OpenMP, GPU code or a whole extension, and still exit with 0. It may
also get past the compiler wrappers. `check_identical` compares two builds.
"""

import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from zipfile import ZipFile

from buildkit.audit.selection import is_sample, module_path
from buildkit.binary.read import wheel_binaries
from buildkit.builder.env.libraries import known_libraries
from buildkit.builder.sbom import files_containing
from buildkit.builder.source.prebuilt import SOURCE_SUFFIXES
from buildkit.core import process
from buildkit.core.errors import (
    BuildFailedError,
    CheckFailedError,
)
from buildkit.core.files import text_if_readable
from buildkit.cuda.gpus import Compute
from buildkit.toolchain.toolchain import Toolchain

_OPENMP_ENTRY_POINTS = ("GOMP_parallel", "__kmpc_fork_call")
_CMAKE_FALSE = {"", "0", "OFF", "NO", "N", "FALSE", "IGNORE", "NOTFOUND"}
_GPU_FIX = (
    "The project overrides CMAKE_CUDA_ARCHITECTURES. Pass its own option for that with -D, or "
    "remove its -gencode and -arch flags."
)

_SYSTEM_HEADERS = ("/usr/include/", "/usr/local/include/")
_COMPILER = re.compile(r"(gcc|clang)(-\d+)?")
_SIGNATURE = re.compile(r"\(.*\) \d[\d.]+|.*clang version [\d.]+")

_EXTENSION_ATTEMPT = re.compile(
    r"(?m)^building '([\w.*]+)' extension$|optional Rust extension ([\w.]+) failed"
)
_ERROR = (
    r"\S.*?:\d+: (fatal )?error: .*|.*(cannot find|unable to find library) -l\S+"
    r"|\S*(cc|\+\+|cc1\w*|clang|collect2|lld)(-\d+)?: (fatal )?error: .*|Error compiling Cython.*"
)
# Programs for manuals, tests and versions, whose absence costs no code.
_TOOLS = r"(?i:doxygen|sphinx|latex|git|pkg-?config|perl|gtest|catch2|clang\S+|ccache|valgrind)\b"
_NOT_FOUND = (
    rf"(Run-time dependency|Library|Has header) (?!{_TOOLS}).* NO\b.*"
    rf"|-- Could NOT find (?!{_TOOLS}).*"
)
_FAULT = re.compile(rf"(?m)^({_ERROR}|{_NOT_FOUND})")
_MISSING_HEADER = re.compile(r"error: '?([\w./+-]+)'?(?:: No such file| file not found)")
_NATIVE = re.compile(r".*\.so(\.\d+)*")
_COMPILED_STARTS = (b"\x7fELF", b"!<arch>")


def only_wheel(folder: Path, log: Path) -> Path:
    """Return the wheel that a driver has left in `folder`, or fail unless there is just one."""
    if len(wheels := list(folder.glob("*.whl"))) != 1:
        raise BuildFailedError(
            f"Packaging left {len(wheels)} wheels, not one.", f"The full log is {log}"
        )
    return wheels[0]


def is_openmp_off(option: str | None, defines: Mapping[str, str]) -> bool:
    """Return whether these CMake variables turn OpenMP off. `option` is the project's for it."""
    if option:
        return defines.get(option, "ON").upper() in _CMAKE_FALSE
    return defines.get("CMAKE_DISABLE_FIND_PACKAGE_OpenMP", "").upper() not in _CMAKE_FALSE


def check_openmp(
    wheel: Path, build_folder: Path, option: str | None, defines: Mapping[str, str]
) -> None:
    """Fail if the project wants OpenMP, and no binary in the wheel uses it."""
    if option and is_openmp_off(option, defines):
        return
    if not option and not _failed_to_find_openmp(build_folder):
        return
    for binary in wheel_binaries(wheel).values():
        if any(
            name.startswith(_OPENMP_ENTRY_POINTS) for name in (*binary.imports, *binary.exports)
        ):
            return
    opt_out = f"{option}=OFF" if option else "CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON"
    raise BuildFailedError(
        "The project wants OpenMP, but was built without it, so it would use one core.",
        f"Use a compiler that has OpenMP, or accept that with -D {opt_out}.",
    )


def check_gpu_code(wheel: Path, compute: Sequence[Compute], *, required: bool) -> None:
    """Fail unless the wheel's GPU code is for exactly these GPUs.

    Without `required`, as where the profile only lists the target's GPUs, it may have none.
    """
    found = {name: each.cuda for name, each in wheel_binaries(wheel).items() if each.cuda}
    if required and not found:
        raise CheckFailedError(
            "GPU code was asked for, and the build made none.",
            "Turn on the project's own option for CUDA with -D, or pass --compute none.",
        )
    sass = {f"sm_{each.digits}" for each in compute}
    ptx = {f"sm_{each.digits}" for each in compute if each.ptx}
    faults = [
        f"{name} {fault}"
        for name, code in found.items()
        for fault in (
            *_gpu_differences("machine code", code.sass, sass),
            *_gpu_differences("PTX", code.ptx, ptx),
        )
    ]
    if faults:
        asked = ", ".join(map(str, compute))
        raise CheckFailedError(
            "\n".join([f"The build ignored --compute {asked}:", *faults]), _GPU_FIX
        )


def _failed_to_find_openmp(build_folder: Path) -> bool:
    cache = build_folder / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    return bool(re.search(r"^OpenMP_C(XX)?_(FLAGS|LIB_NAMES):\w+=.*NOTFOUND$", text, re.MULTILINE))


def _gpu_differences(kind: str, built: Collection[str], asked: set[str]) -> list[str]:
    surplus, lacking = (
        [each for each in built if each not in asked],
        sorted(asked.difference(built)),
    )
    return [
        *([f"has {kind} for {' '.join(surplus)}, which nobody asked for"] if surplus else []),
        *([f"lacks {kind} for {' '.join(lacking)}"] if lacking else []),
    ]


def check_no_host_headers(files_read: Collection[str]) -> None:
    """Fail if the compilers have read a header of the build machine.

    The wrappers drop flags that name such a folder, but a source may include an absolute path.
    """
    if headers := sorted(each for each in files_read if each.startswith(_SYSTEM_HEADERS)):
        raise BuildFailedError(
            f"The project includes {headers[0]}, which belongs to the build machine, and not to "
            "the target.",
            "Include it without its folder, and name its library with --native-library.",
        )


def host_compiled_files(toolchain: Toolchain, tree: Path) -> list[str]:
    """Describe each file of the unpacked wheel `tree` that has code from a host compiler."""
    if not (toolchain.real_compilers or toolchain.compilers).prefix:
        return []  # the profile names this machine's
    startup = b"".join(each.read_bytes() for each in toolchain.sysroot.root.glob("usr/lib*/crt?.o"))
    found = {
        file: compiler
        for signature, compiler in dict(_host_compiler_signatures()).items()
        if signature not in startup
        for file in files_containing(tree, signature)
        if _is_elf(tree / file) and not is_sample(file)
    }
    return [
        f"{file} holds code from this machine's {compiler}, so nothing has checked its headers or "
        "its flags for the CPU.\nHave the project use $CC and $CXX, or cc and c++ from PATH."
        for file, compiler in sorted(found.items())
    ]


def _is_elf(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(4) == b"\x7fELF"


def _host_compiler_signatures() -> Iterator[tuple[bytes, Path]]:
    """Yield what each installed compiler writes into its objects, and that compiler."""
    programs = process.system_programs("[gc]*")
    compilers = {each.resolve(): each for each in programs if _COMPILER.fullmatch(each.name)}
    for compiler in filter(Path.is_file, compilers.values()):
        if stated := _SIGNATURE.search(process.run([compiler, "--version"]).output):
            yield stated[0].encode(), compiler


def missing_extensions(wheel: Path, log: Path, source: Path) -> list[str]:
    """Describe each extension that the log shows to have failed, and that the wheel lacks."""
    output = text_if_readable(log)
    with ZipFile(wheel) as archive:
        names = archive.namelist()
        built = {module_path(it).replace("/", ".") for it in names if _NATIVE.fullmatch(it)}
        has_code = any(archive.open(it).read(8).startswith(_COMPILED_STARTS) for it in names)
    attempts = list(_EXTENSION_ATTEMPT.finditer(output))
    # One that compiled may have been renamed or moved by the project.
    moved = {it.rpartition(".")[2] for it in built - {each[1] or each[2] for each in attempts}}
    messages = {}
    for attempt in attempts:
        module = attempt[1] or attempt[2]
        if module in built or module.rpartition(".")[2] in moved:
            continue
        fault = _FAULT.search(_EXTENSION_ATTEMPT.split(output[attempt.end() :], maxsplit=1)[0])
        has_failed = fault or attempt[2] or f'building extension "{module}" failed' in output
        if has_failed or not built:
            messages[module] = _describe_missing(f"its extension {module}", fault)
    if not (messages or has_code) and (fault := _FAULT.search(output)) and _has_sources(source):
        return [_describe_missing("any compiled code", fault)]
    return list(messages.values())


def _has_sources(tree: Path) -> bool:
    return any(each.suffix.lower() in SOURCE_SUFFIXES for each in tree.rglob("*"))


def _describe_missing(what: str, fault: re.Match[str] | None) -> str:
    lines = [f"The project went on without {what}, so the wheel is slower or does less."]
    name = "NAME"
    if fault:
        lines.append(f"    {fault[0].strip()}")
        if header := _MISSING_HEADER.search(fault[0]):
            having = (key for key, it in known_libraries().items() if header[1] in it["headers"])
            name = next(having, name)
    return "\n".join([*lines, f"If it lacks a library, name that with --native-library {name}."])


def check_identical(first: Path, second: Path) -> None:
    """Fail if two wheels differ, and name the files and the ELF sections that do."""
    if listed := "\n".join(f"    {each}" for each in _wheel_differences(first, second)):
        raise CheckFailedError(
            f"The build is not reproducible. Two builds differ in:\n{listed}",
            f"Look there for times, paths and random values. The wheels are {first} and {second}",
        )


def _wheel_differences(first: Path, second: Path) -> list[str]:
    if first.name != second.name:
        return [f"the names: {first.name} and {second.name}"]
    with ZipFile(first) as one, ZipFile(second) as other:
        names, other_names = set(one.namelist()), set(other.namelist())
        found = [f"{name}: in only one of them" for name in sorted(names ^ other_names)]
        for name in sorted(names & other_names):
            ours, theirs = one.read(name), other.read(name)
            if one.getinfo(name).external_attr != other.getinfo(name).external_attr:
                found.append(f"{name}: its permissions")
            # RECORD only repeats the others.
            if ours != theirs and not name.endswith(".dist-info/RECORD"):
                found.append(f"{name}: {_describe_difference(ours, theirs)}")
    return found or (["the archive itself"] if first.read_bytes() != second.read_bytes() else [])


def _describe_difference(first: bytes, second: bytes) -> str:
    """Name the ELF sections in which two files differ, if they are ELF files."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    def sections(content: bytes) -> set[tuple[str, bytes]]:
        found = ELFFile(io.BytesIO(content)).iter_sections()
        return {(section.name, sha256(section.data()).digest()) for section in found}

    try:
        changed = {name for name, _ in sections(first) ^ sections(second)}
    except ELFError:
        return "its contents"
    return f"sections {', '.join(sorted(changed))}" if changed else "its ELF headers"
