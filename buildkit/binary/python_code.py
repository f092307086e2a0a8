"""The C functions that Python code calls through ctypes, found without running it."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from buildkit.binary.python_module import Handle, Module, SharedHandles
from buildkit.binary.streams import Chunks

_OPENING = (b"DLL(", b"LoadLibrary", b"load_library")
_GLOBAL = b"RTLD_GLOBAL"


@dataclass
class PythonFacts:
    handles: list[Handle] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    """Every literal in the modules that open libraries."""
    loads_globally: bool = False
    """RTLD_GLOBAL is used, so that symbols may come from libraries that no binary names."""


def may_load_libraries(source: bytes) -> bool:
    return any(hint in source for hint in (*_OPENING, _GLOBAL))


def read_python_facts(modules: Mapping[str, Chunks], loaders: Sequence[str]) -> PythonFacts:
    """`loaders` are the modules that `may_load_libraries`; the rest may import their handles."""
    facts = PythonFacts()
    shared: dict[tuple[str, str], Handle] = {}
    for path in loaders:
        source = b"".join(modules[path]())
        facts.loads_globally |= _GLOBAL in source
        if not any(hint in source for hint in _OPENING):
            continue
        module = Module(path, source)
        handles = module.opened_handles()
        module.add_calls(handles)
        facts.handles += handles.values()
        facts.strings |= module.strings
        for (scope, name), handle in handles.items():
            if scope is None and name.isidentifier():
                shared[_module_name(path), name] = handle
    if shared:
        for path, chunks in modules.items():
            _add_imported_calls(path, b"".join(chunks()), shared)
    return facts


def _add_imported_calls(path: str, source: bytes, shared: SharedHandles) -> None:
    # Parsing is slow, so first look for the names as text.
    names = [
        name.encode()
        for home, name in shared
        if home != _module_name(path)
        and f"{name}.".encode() in source
        and (home.encode(errors="replace") in source or f"{home}/" in path)
    ]
    if names:
        module = Module(path, source, only_functions_with=names)
        module.add_calls(module.imported_handles(shared))


def _module_name(path: str) -> str:
    return posixpath.basename(re.sub(r"(/__init__)?\.py$", "", path))
