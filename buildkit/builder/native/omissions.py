"""Noticing that a project has gone on without an extension that it could not compile."""

import re
from pathlib import Path
from zipfile import ZipFile

from buildkit.audit.spares import module_path
from buildkit.builder.native.libraries import known_libraries
from buildkit.builder.source.prebuilt import SOURCES
from buildkit.core.files import text_if_readable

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
