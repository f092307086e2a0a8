"""The C functions that Python code calls through ctypes, found without running it."""

import ast
import posixpath
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from buildkit.binary.streams import Chunks

_OPENERS = frozenset({"CDLL", "PyDLL", "LoadLibrary", "load_library"})
_HINTS = (b"DLL(", b"LoadLibrary", b"load_library", b"RTLD_GLOBAL")
_PROTOTYPE = frozenset({"argtypes", "restype", "errcheck"})
_CATCHES_LOOKUP = frozenset({"AttributeError", "Exception", "BaseException"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class Handle:
    """A variable that holds a library opened by ctypes."""

    strings: set[str] = field(default_factory=set)
    """The literals that its path is made from."""
    calls: dict[str, str] = field(default_factory=dict)
    """The first `file:line` that relies on each function."""


@dataclass
class PythonFacts:
    handles: list[Handle] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    """Every literal in the modules that open libraries."""
    loads_globally: bool = False
    """RTLD_GLOBAL is used, so that symbols may come from libraries that no binary names."""


def may_load_libraries(source: bytes) -> bool:
    return any(hint in source for hint in _HINTS)


def read_python_facts(modules: Mapping[str, Chunks], loaders: Sequence[str]) -> PythonFacts:
    """`loaders` are the modules that `may_load_libraries`; the rest may import their handles."""
    facts = PythonFacts()
    shared: dict[tuple[str, str], Handle] = {}
    for path in loaders:
        source = b"".join(modules[path]())
        facts.loads_globally |= b"RTLD_GLOBAL" in source
        module = _Module(path, source)
        handles = module.opened_handles()
        module.add_calls(handles)
        facts.handles += handles.values()
        facts.strings |= module.strings
        for (scope, name), handle in handles.items():
            if scope is None and name.isidentifier():
                shared[_module_name(path), name] = handle
    if shared:
        # Parsing is slow, so first look for a use of one of the names.
        uses = [f"{name}.".encode() for _, name in shared]
        homes = [home.encode(errors="replace") for home, _ in shared]
        for path, chunks in modules.items():
            source = b"".join(chunks())
            if any(use in source and home in source for use, home in zip(uses, homes, strict=True)):
                module = _Module(path, source)
                module.add_calls(module.imported_handles(shared))
    return facts


_Variable = tuple[ast.AST | None, str]
"""The function that it is local to, if any, and its dotted name."""


class _Module:
    def __init__(self, path: str, source: bytes) -> None:
        self._path = path
        self.strings: set[str] = set()
        self._assigned: dict[_Variable, list[ast.expr]] = {}
        self._functions: dict[str, ast.AST] = {}
        self._opening: set[ast.AST | None] = set()
        self._imports: list[ast.ImportFrom] = []
        self._uses: list[tuple[ast.AST | None, ast.Attribute]] = []
        self._optional: set[str] = set()
        self._globals: set[_Variable] = set()
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return  # written for another Python: nothing can be said about it
        for node, scope, guarded in _walk(tree):
            self._note(node, scope, guarded)

    def opened_handles(self) -> dict[_Variable, Handle]:
        handles: dict[_Variable, Handle] = {}
        for variable, values in self._assigned.items():
            for call in values:
                function = self._functions.get(_called(call))
                if _called(call) in _OPENERS or (function and function in self._opening):
                    handle = handles.setdefault(variable, Handle())
                    handle.strings |= self._literals(call, variable[0])
        return handles

    def imported_handles(self, shared: Mapping[tuple[str, str], Handle]) -> dict[_Variable, Handle]:
        handles: dict[_Variable, Handle] = {
            (None, f"{home}.{name}"): handle for (home, name), handle in shared.items()
        }
        for statement in self._imports:
            package = posixpath.basename(posixpath.dirname(self._path))
            home = (statement.module or package).rpartition(".")[2]
            for alias in statement.names:
                if handle := shared.get((home, alias.name)):
                    handles[None, alias.asname or alias.name] = handle
        return handles

    def add_calls(self, handles: Mapping[_Variable, Handle]) -> None:
        for scope, use in self._uses:
            handle = handles.get(self._variable(scope, _dotted(use.value)))
            if handle and use.attr not in self._optional and not use.attr.endswith("__"):
                handle.calls.setdefault(use.attr, f"{self._path}:{use.lineno}")

    def _note(self, node: ast.AST, scope: ast.AST | None, guarded: bool) -> None:
        match node:
            case ast.Constant(value=str(text)):
                self.strings.add(text)
            case ast.Call(
                func=ast.Name("hasattr" | "getattr"), args=[_, ast.Constant(str(name)), *_]
            ):
                self._optional.add(name)
            case ast.Call() if _called(node) in _OPENERS:
                self._opening.add(scope)
            case ast.Call(func=ast.Attribute() as use):
                self._add_use(scope, use, guarded)
            case ast.Attribute(value=ast.Attribute() as use, attr=attr) if attr in _PROTOTYPE:
                self._add_use(scope, use, guarded)
            case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) if node.value:
                if isinstance(target, ast.Attribute):
                    self._optional.add(target.attr)  # set from Python, so not looked up
                name = _dotted(target)
                owner = (
                    scope if name.isidentifier() and (scope, name) not in self._globals else None
                )
                self._assigned.setdefault((owner, name), []).append(node.value)
            case ast.Global(names=names):
                self._globals |= {(scope, name) for name in names}
            case ast.arg(arg=name):
                self._assigned.setdefault((scope, name), [])
            case ast.FunctionDef(name=name):
                self._functions[name] = node
            case ast.ImportFrom():
                self._imports.append(node)

    def _add_use(self, scope: ast.AST | None, use: ast.Attribute, guarded: bool) -> None:
        if guarded:
            self._optional.add(use.attr)
        else:
            self._uses.append((scope, use))

    def _variable(self, scope: ast.AST | None, name: str) -> _Variable:
        return (scope, name) if (scope, name) in self._assigned else (None, name)

    def _literals(self, expression: ast.expr, scope: ast.AST | None) -> set[str]:
        """The strings in an expression, and in the variables and functions that it names."""
        found = set()
        pending: list[tuple[ast.AST, ast.AST | None]] = [(expression, scope)]
        seen: set[ast.AST] = set()
        while pending:
            top, scope = pending.pop()
            if top in seen:
                continue
            seen.add(top)
            for node in ast.walk(top):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    found.add(node.value)
                elif isinstance(node, ast.Name):
                    variable = self._variable(scope, node.id)
                    pending += [(value, variable[0]) for value in self._assigned.get(variable, ())]
                    if function := self._functions.get(node.id):
                        pending.append((function, function))
        return found


def _walk(tree: ast.AST) -> Iterator[tuple[ast.AST, ast.AST | None, bool]]:
    """Each node in source order, with its function, and whether a failed lookup is caught."""
    pending: list[tuple[ast.AST, ast.AST | None, bool]] = [(tree, None, False)]
    while pending:
        node, scope, guarded = pending.pop()
        yield node, scope, guarded
        if isinstance(node, _FUNCTIONS):
            scope = node
        guarded = guarded or _catches_failed_lookup(node)
        pending += [(child, scope, guarded) for child in ast.iter_child_nodes(node)][::-1]


def _catches_failed_lookup(node: ast.AST) -> bool:
    caught: list[ast.expr | None]
    if isinstance(node, ast.Try):
        caught = [handler.type for handler in node.handlers]
    elif isinstance(node, ast.With):
        caught = [i.context_expr for i in node.items if _called(i.context_expr) == "suppress"]
    else:
        return False
    return any(
        kind is None or any(_dotted(part) in _CATCHES_LOOKUP for part in ast.walk(kind))
        for kind in caught
    )


def _called(node: ast.AST) -> str:
    return _dotted(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _dotted(node: ast.AST) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "?", *reversed(parts)])


def _module_name(path: str) -> str:
    return posixpath.basename(re.sub(r"(/__init__)?\.py$", "", path))
