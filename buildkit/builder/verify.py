"""Refusing a compiled wheel that lacks what was asked for: OpenMP, or code for the right GPUs.

Where two wheels differ: which members, and in an ELF file, which sections.

Noticing what of the build machine has got past the scripts that stand for the compilers.

Noticing that a project has gone on without an extension that it could not compile.

Detecting what a project downloads by itself, and refusing that in a locked build.
"""

import io
import re
import threading
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from zipfile import ZipFile

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from buildkit.audit.selection import is_sample, module_path
from buildkit.binary import wheel_binaries
from buildkit.builder.cache.reuse import files_read, has_unknown_inputs
from buildkit.builder.env.libraries import known_libraries
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import mask
from buildkit.builder.sbom import files_holding
from buildkit.builder.source.prebuilt import SOURCES
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import (
    BuildFailedError,
    BuildkitError,
    CheckFailedError,
    InputError,
    UnavailableError,
)
from buildkit.core.files import text_if_readable
from buildkit.cuda.gpus import Compute
from buildkit.network.download import diagnose
from buildkit.toolchain.toolchain import Toolchain

_ENTRY_POINTS = ("GOMP_parallel", "__kmpc_fork_call")
_CMAKE_FALSE = {"", "0", "OFF", "NO", "N", "FALSE", "IGNORE", "NOTFOUND"}
_GPU_CURE = (
    "The project overrides CMAKE_CUDA_ARCHITECTURES. Pass its own option for that with -D, or "
    "remove its -gencode and -arch flags."
)

_SYSTEM_HEADERS = ("/usr/include/", "/usr/local/include/")
_COMPILER = re.compile(r"(gcc|clang)(-\d+)?")
_SIGNATURE = re.compile(r"\(.*\) \d[\d.]+|.*clang version [\d.]+")

_ATTEMPT = re.compile(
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

_URL = r"(?:https?|ftp|git|ssh)://[^\s'\";]+"
# In the words of CMake, git, Meson and pip or urllib.
_FAILED = re.compile(
    rf"(?:downloading|unable to access|clone repository:|ould not get) '?({_URL})"
    r"|Each download failed|is the internet available|urlopen error|Max retries exceeded with url"
)
_COMPILER_ERROR = re.compile(r":\d+: (fatal )?error: |undefined reference to")
_BY_MESON = re.compile(rf"(?m)^Downloading \S+ (?:source|patch) from ({_URL})")
# In the files where FetchContent and ExternalProject keep what they have fetched.
_CMAKE_NOTE = re.compile(rf"(?m)^(?:url\(s\)|repository)=({_URL})")
_CURE = (
    "If the project can use an installed library in its place, name that with --native-library, "
    "and turn the download off with the project's own option (-D or -C). For CMake's FetchContent, "
    "-D FETCHCONTENT_SOURCE_DIR_<NAME>=FOLDER gives it a copy."
)


def only_wheel(folder: Path, log: Path) -> Path:
    if len(wheels := list(folder.glob("*.whl"))) != 1:
        raise BuildFailedError(
            f"Packaging left {len(wheels)} wheels, not one.", f"The full log is {log}"
        )
    return wheels[0]


def is_turned_off(option: str | None, defines: Mapping[str, str]) -> bool:
    if option:
        return defines.get(option, "ON").upper() in _CMAKE_FALSE
    return defines.get("CMAKE_DISABLE_FIND_PACKAGE_OpenMP", "").upper() not in _CMAKE_FALSE


def check_openmp(
    wheel: Path, build_folder: Path, option: str | None, defines: Mapping[str, str]
) -> None:
    if option and is_turned_off(option, defines):
        return
    if not option and not _sought_in_vain(build_folder):
        return
    for binary in wheel_binaries(wheel).values():
        if any(name.startswith(_ENTRY_POINTS) for name in (*binary.imports, *binary.exports)):
            return
    opt_out = f"{option}=OFF" if option else "CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON"
    raise BuildFailedError(
        "The project wants OpenMP, but was built without it, so it would use one core.",
        f"Use a compiler that has OpenMP, or accept that with -D {opt_out}.",
    )


def check_gpu_code(wheel: Path, compute: Sequence[Compute], *, required: bool) -> None:
    """`required` is false where the profile only says that the target has these GPUs."""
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
            *_differences("machine code", code.sass, sass),
            *_differences("PTX", code.ptx, ptx),
        )
    ]
    if faults:
        asked = ", ".join(map(str, compute))
        raise CheckFailedError(
            "\n".join([f"The build ignored --compute {asked}:", *faults]), _GPU_CURE
        )


def _sought_in_vain(build_folder: Path) -> bool:
    cache = build_folder / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    return bool(re.search(r"^OpenMP_C(XX)?_(FLAGS|LIB_NAMES):\w+=.*NOTFOUND$", text, re.MULTILINE))


def _differences(kind: str, built: Collection[str], asked: set[str]) -> list[str]:
    surplus, lacking = (
        [each for each in built if each not in asked],
        sorted(asked.difference(built)),
    )
    return [
        *([f"has {kind} for {' '.join(surplus)}, which nobody asked for"] if surplus else []),
        *([f"lacks {kind} for {' '.join(lacking)}"] if lacking else []),
    ]


def check_identical(first: Path, second: Path) -> None:
    if listed := "\n".join(f"    {each}" for each in _wheel_differences(first, second)):
        raise CheckFailedError(
            f"The build is not reproducible. Two builds differ in:\n{listed}",
            f"Look there for times, paths and random values. The wheels are {first} and {second}",
        )


def _wheel_differences(first: Path, second: Path) -> list[str]:
    if first.name != second.name:
        return [f"the names: {first.name} and {second.name}"]
    with zipfile.ZipFile(first) as one, zipfile.ZipFile(second) as other:
        names, other_names = set(one.namelist()), set(other.namelist())
        found = [f"{name}: in only one of them" for name in sorted(names ^ other_names)]
        for name in sorted(names & other_names):
            ours, theirs = one.read(name), other.read(name)
            if one.getinfo(name).external_attr != other.getinfo(name).external_attr:
                found.append(f"{name}: its permissions")
            # RECORD only repeats the others.
            if ours != theirs and not name.endswith(".dist-info/RECORD"):
                found.append(f"{name}: {_where(ours, theirs)}")
    return found or (["the archive itself"] if first.read_bytes() != second.read_bytes() else [])


def _where(first: bytes, second: bytes) -> str:
    try:
        changed = {name for name, _ in _sections(first) ^ _sections(second)}
    except ELFError:
        return "its contents"
    return f"sections {', '.join(sorted(changed))}" if changed else "its ELF headers"


def _sections(content: bytes) -> set[tuple[str, bytes]]:
    sections = ELFFile(io.BytesIO(content)).iter_sections()
    return {(section.name, sha256(section.data()).digest()) for section in sections}


def refuse_own_headers(plan: Plan, workspace: Workspace) -> None:
    """A source may include one by its absolute path, which no flag shows."""
    if has_unknown_inputs(plan):
        return
    if headers := sorted(it for it in files_read(workspace) if it.startswith(_SYSTEM_HEADERS)):
        raise BuildFailedError(
            f"The project includes {headers[0]}, which belongs to the build machine, and not to "
            "the target.",
            "Include it without its folder, and name its library with --native-library.",
        )


def made_by_own_compilers(toolchain: Toolchain, tree: Path) -> list[str]:
    """Describe each file of the unpacked wheel `tree` that has code from a host compiler."""
    if not (toolchain.unguarded or toolchain.compilers).prefix:
        return []  # the profile names this machine's
    startup = b"".join(each.read_bytes() for each in toolchain.sysroot.root.glob("usr/lib*/crt?.o"))
    found = {
        file: compiler
        for signature, compiler in dict(_signatures()).items()
        if signature not in startup
        for file in files_holding(tree, signature)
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


def _signatures() -> Iterator[tuple[bytes, Path]]:
    """What each installed compiler writes into its objects."""
    programs = process.system_programs("[gc]*")
    compilers = {each.resolve(): each for each in programs if _COMPILER.fullmatch(each.name)}
    for compiler in filter(Path.is_file, compilers.values()):
        if stated := _SIGNATURE.search(process.run([compiler, "--version"]).output):
            yield stated[0].encode(), compiler


def dropped_extensions(wheel: Path, log: Path, source: Path) -> list[str]:
    """Describe each extension that the log shows to have failed, and that the wheel lacks."""
    output = text_if_readable(log)
    with ZipFile(wheel) as archive:
        names = archive.namelist()
        built = {module_path(it).replace("/", ".") for it in names if _NATIVE.fullmatch(it)}
        has_code = any(archive.open(it).read(8).startswith(_COMPILED_STARTS) for it in names)
    attempts = list(_ATTEMPT.finditer(output))
    # One that compiled may have been renamed or moved by the project.
    moved = {it.rpartition(".")[2] for it in built - {each[1] or each[2] for each in attempts}}
    messages = {}
    for attempt in attempts:
        module = attempt[1] or attempt[2]
        if module in built or module.rpartition(".")[2] in moved:
            continue
        fault = _FAULT.search(_ATTEMPT.split(output[attempt.end() :], maxsplit=1)[0])
        has_failed = fault or attempt[2] or f'building extension "{module}" failed' in output
        if has_failed or not built:
            messages[module] = _message(f"its extension {module}", fault)
    if not (messages or has_code) and (fault := _FAULT.search(output)) and _has_sources(source):
        return [_message("any compiled code", fault)]
    return list(messages.values())


def _has_sources(tree: Path) -> bool:
    return any(each.suffix.lower() in SOURCES for each in tree.rglob("*"))


def _message(what: str, fault: re.Match[str] | None) -> str:
    lines = [f"The project went on without {what}, so the wheel is slower or does less."]
    name = "NAME"
    if fault:
        lines.append(f"    {fault[0].strip()}")
        if header := _MISSING_HEADER.search(fault[0]):
            having = (key for key, it in known_libraries().items() if header[1] in it["headers"])
            name = next(having, name)
    return "\n".join([*lines, f"If it lacks a library, name that with --native-library {name}."])


@contextmanager
def blaming_downloads(context: Context, name: str, log: Path) -> Iterator[None]:
    """A failed download shows as a long error of CMake's, far from its cause."""
    try:
        yield
    except BuildFailedError as error:
        output = text_if_readable(log)
        if not (failures := list(_FAILED.finditer(output))):
            raise
        what = next((each[1] for each in failures if each[1]), "something")
        lines = [f"{name} downloads {what} as it configures, and that failed."]
        if _COMPILER_ERROR.search(output, failures[0].end()):  # so it went on without
            raise BuildFailedError(error.cause, f"Before that, {lines[0]}\n{error.cure}") from error
        cures = [_CURE, f"The full log is {log}"]
        if context.offline:
            lines.append("'buildkit fetch' cannot get it ahead of time, so --offline cannot work.")
        elif fault := diagnose("it", output[failures[0].start() :]):
            lines.append(fault.cause)
            cures.insert(0, fault.cure)
        raise UnavailableError("\n".join(lines), "\n".join(cures)) from error


@contextmanager
def refusing_downloads(plan: Plan) -> Iterator[dict[str, str]]:
    """Yield variables that send a locked build's downloads to a proxy which refuses them all.

    The block then fails if anything asked, even where the project went on without it.
    """
    if not plan.settings.forbids_downloads:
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
            yield variables | {name.upper(): value for name, value in variables.items()}
        except BuildkitError:
            if not asked:
                raise
        finally:
            server.shutdown()
    if asked:
        raise _not_pinned(plan, asked)


def unpinned_downloads(plan: Plan, workspace: Workspace) -> list[str]:
    """Describe what CMake or Meson has downloaded, or fail on that if the build is locked.

    This also sees a clone over ssh, which goes through no proxy.
    """
    if plan.recipe.cmake.clones:  # the recipe has seen to them
        return []
    folders = (workspace.build, workspace.tree, workspace.folder / "tmp")
    notes = (each for folder in folders for each in folder.rglob("*-???info.txt"))
    urls = {url for each in notes for url in _CMAKE_NOTE.findall(text_if_readable(each))}
    if not (urls := urls | set(_BY_MESON.findall(text_if_readable(workspace.log)))):
        return []
    if plan.settings.forbids_downloads:
        raise _not_pinned(plan, urls)
    return [
        f"{plan.recipe.name} downloads {_listed(plan, urls)} as it configures. No lock file "
        f"pins that, the SBOM does not list it, and --offline cannot supply it.\n{_CURE}"
    ]


def _not_pinned(plan: Plan, places: Collection[str]) -> InputError:
    return InputError(
        f"{plan.recipe.name} downloads from {_listed(plan, places)} as it builds, and the lock "
        "file does not pin that.",
        f"{_CURE}\nTo accept the download, pass --allow-unpinned-downloads.",
    )


def _listed(plan: Plan, places: Collection[str]) -> str:
    return mask(", ".join(sorted(places)), plan.settings.secrets)
