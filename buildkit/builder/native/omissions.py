"""Noticing that a project has gone on without an extension that it could not compile."""

import re
from pathlib import Path
from zipfile import ZipFile

from buildkit.builder.native.libraries import known_libraries
from buildkit.core.files import text_if_readable

_ATTEMPT = re.compile(
    r"(?m)^building '([\w.*]+)' extension$|optional Rust extension ([\w.]+) failed"
)
_FAULT = re.compile(
    r"(?m)^(\S.*?:\d+: (fatal )?error: .*|.*(cannot find|unable to find library) -l\S+"
    r"|(Run-time dependency|Library|Has header) .* NO\b.*|-- Could NOT find .*)"
)
_MISSING_HEADER = re.compile(r"error: '?([\w./+-]+)'?(?:: No such file| file not found)")
_NATIVE = re.compile(r".*\.so(\.\d+)*")


def dropped_extensions(wheel: Path, log: Path) -> list[str]:
    """Describe each extension that the log shows to have failed, and that the wheel lacks."""
    output = text_if_readable(log)
    with ZipFile(wheel) as archive:
        native = [Path(name).name for name in archive.namelist() if _NATIVE.fullmatch(name)]
    built = {name.partition(".")[0] for name in native}
    messages = {}
    for attempt in _ATTEMPT.finditer(output):
        module = attempt[1] or attempt[2]
        # One that compiled may have been renamed or moved by the project.
        its_output = _ATTEMPT.split(output[attempt.end() :], maxsplit=1)[0]
        fault = _FAULT.search(its_output)
        if module.rpartition(".")[2] not in built and (fault or attempt[2] or not native):
            messages[module] = _message(f"its extension {module}", fault)
    if not messages and not native and (fault := _FAULT.search(output)):
        return [_message("any compiled code", fault)]
    return list(messages.values())


def _message(what: str, fault: re.Match[str] | None) -> str:
    lines = [f"The project went on without {what}, so the wheel is slower or does less."]
    name = "NAME"
    if fault:
        lines.append(f"    {fault[0].strip()}")
        if header := _MISSING_HEADER.search(fault[0]):
            having = (key for key, it in known_libraries().items() if header[1] in it["headers"])
            name = next(having, name)
    return "\n".join([*lines, f"If it lacks a library, name that with --native-library {name}."])
