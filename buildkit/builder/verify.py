"""Check that a build has made what was asked for, from nothing but its recorded inputs.

A project may go on without OpenMP, GPU code or a whole extension, and still exit with 0. It may
get past the compiler wrappers to this machine's headers and compilers, give other bytes each time,
or download code by itself. The checks below follow that order.
"""

import io
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from zipfile import ZipFile

from buildkit.audit.selection import is_sample, module_path
from buildkit.binary.read import wheel_binaries
from buildkit.builder.plan import Workspace
from buildkit.builder.sbom import files_containing
from buildkit.builder.settings import Settings
from buildkit.builder.source.prebuilt import SOURCE_SUFFIXES
from buildkit.core import process
from buildkit.core.errors import (
    BuildFailedError,
    BuildkitError,
    CheckFailedError,
    InputError,
    UnavailableError,
)
from buildkit.core.files import text_if_readable
from buildkit.core.redaction import mask
from buildkit.cuda.gpus import Compute
from buildkit.network.faults import diagnose
from buildkit.recipe.model import Recipe
from buildkit.toolchain.toolchain import Toolchain

_OPENMP_ENTRY_POINTS = ("GOMP_parallel", "__kmpc_fork_call")
_OPENMP_NOT_FOUND = re.compile(r"(?m)^OpenMP_C(XX)?_(FLAGS|LIB_NAMES):\w+=.*NOTFOUND$")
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
_NATIVE = re.compile(r".*\.so(\.\d+)*")
_COMPILED_STARTS = (b"\x7fELF", b"!<arch>")

_URL = r"(?:https?|ftp|git|ssh)://[^\s'\";]+"
# In the words of CMake, git, Meson and pip or urllib.
_DOWNLOAD_FAILED = re.compile(
    rf"(?:downloading|unable to access|clone repository:|ould not get) '?({_URL})"
    r"|Each download failed|is the internet available|urlopen error|Max retries exceeded with url"
)
_COMPILER_ERROR = re.compile(r":\d+: (fatal )?error: |undefined reference to")
_BY_MESON = re.compile(rf"(?m)^Downloading \S+ (?:source|patch) from ({_URL})")
# In the files where FetchContent and ExternalProject keep what they have fetched.
_CMAKE_NOTE = re.compile(rf"(?m)^(?:url\(s\)|repository)=({_URL})")
_DOWNLOAD_FIX = (
    "If the project can use an installed library in its place, name that with --native-library, "
    "and turn the download off with the project's own option (-D or -C). For CMake's FetchContent, "
    "-D FETCHCONTENT_SOURCE_DIR_<NAME>=FOLDER gives it a copy."
)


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
    if not (option or _OPENMP_NOT_FOUND.search(text_if_readable(build_folder / "CMakeCache.txt"))):
        return
    symbols = (name for it in wheel_binaries(wheel).values() for name in (*it.imports, *it.exports))
    if any(name.startswith(_OPENMP_ENTRY_POINTS) for name in symbols):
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
    faults = []
    for name, code in found.items():
        for kind, built, wanted in (("machine code", code.sass, sass), ("PTX", code.ptx, ptx)):
            if surplus := [each for each in built if each not in wanted]:
                faults.append(f"{name} has {kind} for {' '.join(surplus)}, which nobody asked for")
            if lacking := sorted(wanted.difference(built)):
                faults.append(f"{name} lacks {kind} for {' '.join(lacking)}")
    if faults:
        asked = ", ".join(map(str, compute))
        raise CheckFailedError(
            "\n".join([f"The build ignored --compute {asked}:", *faults]), _GPU_FIX
        )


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
    if not (messages or has_code) and (fault := _FAULT.search(output)):
        has_sources = any(each.suffix.lower() in SOURCE_SUFFIXES for each in source.rglob("*"))
        return [_describe_missing("any compiled code", fault)] if has_sources else []
    return list(messages.values())


def _describe_missing(what: str, fault: re.Match[str] | None) -> str:
    lines = [f"The project went on without {what}, so the wheel is slower or does less."]
    lines += [f"    {fault[0].strip()}"] if fault else []
    return "\n".join([*lines, "If it lacks a library, name that with --native-library NAME."])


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


@contextmanager
def explain_failed_downloads(name: str, log: Path, *, offline: bool) -> Iterator[None]:
    """Name the download if one has failed the block. CMake's own error is long, and hides it."""
    try:
        yield
    except BuildFailedError as error:
        output = text_if_readable(log)
        if not (failures := list(_DOWNLOAD_FAILED.finditer(output))):
            raise
        what = next((each[1] for each in failures if each[1]), "something")
        lines = [f"{name} downloads {what} as it configures, and that failed."]
        if _COMPILER_ERROR.search(output, failures[0].end()):  # so it went on without
            raise BuildFailedError(error.cause, f"Before that, {lines[0]}\n{error.cure}") from error
        fixes = [_DOWNLOAD_FIX, f"The full log is {log}"]
        if offline:
            lines.append("'buildkit fetch' cannot get it ahead of time, so --offline cannot work.")
        elif fault := diagnose("it", output[failures[0].start() :]):
            lines.append(fault.cause)
            fixes.insert(0, fault.cure)
        raise UnavailableError("\n".join(lines), "\n".join(fixes)) from error


@contextmanager
def refuse_downloads(name: str, settings: Settings) -> Iterator[dict[str, str]]:
    """Yield variables that send a locked build's downloads to a proxy which refuses them all.

    The block then fails if anything asked, even where the project went on without it.
    """
    if not settings.forbids_downloads:
        yield {}
        return
    asked: set[str] = set()

    class Refusal(StreamRequestHandler):
        def handle(self) -> None:
            with suppress(ConnectionError):
                asked.update(self.rfile.readline().decode(errors="replace").split()[1:2])
                while self.rfile.readline().strip():  # the headers
                    pass
                self.wfile.write(b"HTTP/1.0 403 Not in the lock file\r\n\r\n")

    with ThreadingTCPServer(("127.0.0.1", 0), Refusal) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_address[1]}"
        variables = {f"{scheme}_proxy": address for scheme in ("http", "https", "ftp", "all")}
        variables["no_proxy"] = ""
        try:
            yield variables | {key.upper(): value for key, value in variables.items()}
        except BuildkitError:
            if not asked:
                raise
        finally:
            server.shutdown()
    if asked:
        raise _not_pinned(name, settings, asked)


def unpinned_downloads(recipe: Recipe, settings: Settings, workspace: Workspace) -> list[str]:
    """Describe what CMake or Meson has downloaded, or fail on that if the build is locked.

    This also sees a clone over ssh, which goes through no proxy.
    """
    if recipe.cmake.clones:  # the recipe pins them
        return []
    folders = (workspace.build, workspace.tree, workspace.folder / "tmp")
    notes = (each for folder in folders for each in folder.rglob("*-???info.txt"))
    urls = {url for each in notes for url in _CMAKE_NOTE.findall(text_if_readable(each))}
    if not (urls := urls | set(_BY_MESON.findall(text_if_readable(workspace.log)))):
        return []
    if settings.forbids_downloads:
        raise _not_pinned(recipe.name, settings, urls)
    return [
        f"{recipe.name} downloads {_listed(settings, urls)} as it configures. No lock file "
        f"pins that, the SBOM does not list it, and --offline cannot supply it.\n{_DOWNLOAD_FIX}"
    ]


def _not_pinned(name: str, settings: Settings, places: Collection[str]) -> InputError:
    return InputError(
        f"{name} downloads from {_listed(settings, places)} as it builds, and the lock "
        "file does not pin that.",
        f"{_DOWNLOAD_FIX}\nTo accept the download, pass --allow-unpinned-downloads.",
    )


def _listed(settings: Settings, places: Collection[str]) -> str:
    return mask(", ".join(sorted(places)), settings.secrets)
