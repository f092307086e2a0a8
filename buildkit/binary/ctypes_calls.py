"""Find the C functions that Python code calls through ctypes, without running that code."""

import ast
import posixpath
import re
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from buildkit.binary.zips import Chunks

_OPENERS = frozenset({"CDLL", "PyDLL", "LoadLibrary", "load_library"})
_MAX_OPENINGS = 64  # tracing the path of one may walk the whole module
_OF_THE_HANDLE_ITSELF = frozenset({"_FuncPtr", "_handle", "_name"})
_CATCHES_LOOKUP = frozenset({"AttributeError", "Exception", "BaseException"})
_LEAVES = (ast.Name, ast.Constant)
_GUARDS = (ast.Try, ast.With)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

Scope = ast.AST | None
"""A function, or None for the module."""
Variable = tuple[Scope, str]
SharedHandles = Mapping[tuple[str, str], "Handle"]
"""The module-level handles, by the last part of their module's name and their own name."""

_OPENING = (b"DLL(", b"LoadLibrary", b"load_library")
_GLOBAL = b"RTLD_GLOBAL"


@dataclass
class Handle:
    """A variable that holds a library opened by ctypes."""

    strings: set[str] = field(default_factory=set)
    """The literals that its path is made from."""
    calls: dict[str, str] = field(default_factory=dict)
    """The first `file:line` that relies on each function."""
    optional: set[str] = field(default_factory=set)
    """Names that a module which uses it probes for or sets: the library need not have them."""

    @property
    def required_calls(self) -> dict[str, str]:
        return {name: place for name, place in self.calls.items() if name not in self.optional}


@dataclass
class PythonFacts:
    """How the Python code of an artifact uses ctypes."""

    handles: list[Handle] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    """Every literal in the modules that open libraries."""
    loads_globally: bool = False
    """RTLD_GLOBAL is used, so that symbols may come from libraries that no binary names."""


def may_load_libraries(source: bytes) -> bool:
    """Whether a module's text suggests that it opens libraries. This is far faster than parsing."""
    return any(hint in source for hint in (*_OPENING, _GLOBAL))


def read_python_facts(modules: Mapping[str, Chunks], loaders: Sequence[str]) -> PythonFacts:
    """Find the libraries that `modules` open, and the functions that they look up in them.

    `loaders` are the modules that `may_load_libraries`. The rest may import their handles.
    """
    facts = PythonFacts()
    shared: dict[tuple[str, str], Handle] = {}
    for path in loaders:
        source = b"".join(modules[path]())
        facts.loads_globally |= _GLOBAL in source
        if not any(hint in source for hint in _OPENING):
            continue
        module = _Module(path, source)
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
    """Add to the `shared` handles what a module that imports them looks up."""
    # Parsing is slow, so first look for the names as text.
    own = _module_name(path)
    names = [
        name.encode()
        for home, name in shared
        if home != own
        and (f"{home}/" in path or home.encode(errors="replace") in source)
        and f"{name}.".encode() in source
    ]
    if names:
        module = _Module(path, source, only_functions_with=names)
        module.add_calls(module.imported_handles(shared))


def _module_name(path: str) -> str:
    return posixpath.basename(re.sub(r"(/__init__)?\.py$", "", path))


class _Module:
    """One module's assignments and attribute lookups, from which its handles are traced."""

    def __init__(self, path: str, source: bytes, only_functions_with: Sequence[bytes] = ()) -> None:
        self._path = path
        self.strings: set[str] = set()
        self._assigned: dict[Variable, list[ast.expr]] = {}
        self._globals: set[Variable] = set()
        self._functions: dict[str, ast.AST] = {}
        self._returned: dict[Scope, list[ast.expr]] = defaultdict(list)
        self._imports: list[ast.ImportFrom] = []
        self._lookups: list[tuple[Scope, ast.expr, str]] = []
        self._optional = set(_OF_THE_HANDLE_ITSELF)
        for node, scope, guarded in _walk(source, only_functions_with):
            self._note(node, scope, guarded)

    def opened_handles(self) -> dict[Variable, Handle]:
        """Return the variables to which it assigns an opened library."""
        openers = _OPENERS | {
            name for name, f in self._functions.items() if self._returns_handle(f)
        }
        handles: dict[Variable, Handle] = defaultdict(Handle)
        bindings = ((name, value) for name, values in self._assigned.items() for value in values)
        openings = ((name, value) for name, value in bindings if _called(value) in openers)
        for variable, call in islice(openings, _MAX_OPENINGS):
            handles[variable].strings |= self._literals(call, variable[0])
        return dict(handles)

    def imported_handles(self, shared: SharedHandles) -> dict[Variable, Handle]:
        """Return the `shared` handles, by the names under which this module may know them."""
        handles: dict[Variable, Handle] = {
            (None, f"{home}.{name}"): handle for (home, name), handle in shared.items()
        }
        package = posixpath.basename(posixpath.dirname(self._path))
        for statement in self._imports:
            home = (statement.module or package).rpartition(".")[2]
            for alias in statement.names:
                if handle := shared.get((home, alias.name)):
                    handles[None, alias.asname or alias.name] = handle
        return handles

    def add_calls(self, handles: Mapping[Variable, Handle]) -> None:
        """Record in each handle the functions that this module looks up on it."""
        for each in handles.values():
            each.optional |= self._optional
        for scope, owner, name in self._lookups:
            handle = handles.get(self._variable(scope, _dotted(owner)))
            if handle and not name.endswith("__"):
                handle.calls.setdefault(name, f"{self._path}:{owner.lineno}")

    def _note(self, node: ast.AST, scope: Scope, guarded: bool) -> None:
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                self._values(scope, name)
            case ast.Constant(str(text)):
                self.strings.add(text)
            case ast.Attribute(owner, name, use) | ast.Subscript(
                owner, ast.Constant(str(name)), use
            ):
                if guarded or not isinstance(use, ast.Load):
                    self._optional.add(name)
                else:
                    self._lookups.append((scope, owner, name))
                if _called(owner) in _OPENERS:
                    self._assigned[scope, _dotted(owner)] = [owner]
            case ast.Call(
                ast.Name("hasattr" | "getattr" | "setattr"), [_, ast.Constant(str(name)), *_]
            ):
                self._optional.add(name)
            case ast.Assign([target, *_]) | ast.AnnAssign(target) if node.value:
                self._values(scope, _dotted(target)).append(node.value)
            case ast.Return(ast.expr() as value):
                self._returned[scope].append(value)
            case ast.Global(names):
                self._globals |= {(scope, name) for name in names}
            case ast.FunctionDef(name):
                self._functions[name] = node
            case ast.ImportFrom():
                self._imports.append(node)

    def _values(self, scope: Scope, name: str) -> list[ast.expr]:
        """Return what is assigned to a variable. An attribute, like `self.lib`, is not local."""
        is_local = "." not in name and (scope, name) not in self._globals
        return self._assigned.setdefault((scope if is_local else None, name), [])

    def _variable(self, scope: Scope, name: str) -> Variable:
        return (scope, name) if (scope, name) in self._assigned else (None, name)

    def _returns_handle(self, function: ast.AST) -> bool:
        return any(
            _called(value) in _OPENERS
            for result in self._returned[function]
            for value in (
                result,
                *self._assigned.get(self._variable(function, _dotted(result)), ()),
            )
        )

    def _literals(self, expression: ast.expr, scope: Scope) -> set[str]:
        """Return the strings in an expression, and in the variables and functions it names."""
        found = set()
        pending: list[tuple[ast.AST, Scope]] = [(expression, scope)]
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


def _walk(source: bytes, words: Sequence[bytes] = ()) -> Iterator[tuple[ast.AST, Scope, bool]]:
    """Yield each node in source order, its scope, and whether an AttributeError there is caught.

    It does not recurse, since deep nesting would exhaust the stack. If there are `words`,
    functions that have none of them are passed over.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # written for another Python: nothing can be said about it
    numbered = enumerate(source.splitlines() if words else (), 1)
    lines = [number for number, line in numbered if any(word in line for word in words)]
    pending: list[tuple[ast.AST, Scope, bool]] = [(tree, None, False)]
    while pending:
        node, scope, guarded = pending.pop()
        yield node, scope, guarded
        if isinstance(node, _LEAVES):
            continue
        if isinstance(node, _FUNCTIONS):
            after = (node.end_lineno or 0) + 1
            if words and bisect_left(lines, node.lineno) == bisect_left(lines, after):
                continue
            scope = node
        elif isinstance(node, _GUARDS):
            guarded = guarded or _catches_failed_lookup(node)
        # Faster than ast.iter_child_nodes, and with no node for each Load or Store.
        for name in reversed(node._fields):
            value = getattr(node, name)
            if isinstance(value, list):
                pending += [(v, scope, guarded) for v in value[::-1] if isinstance(v, ast.AST)]
            elif name != "ctx" and isinstance(value, ast.AST):
                pending.append((value, scope, guarded))


def _called(node: ast.AST) -> str:
    """Return the last part of the name of the function that a call calls."""
    return _dotted(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _dotted(node: ast.AST) -> str:
    """Return an expression's name, such as `self.lib`. One with no name goes by its identity."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else str(id(node)), *reversed(parts)])


def _catches_failed_lookup(node: ast.Try | ast.With) -> bool:
    caught: list[ast.expr | None]
    if isinstance(node, ast.Try):
        caught = [handler.type for handler in node.handlers]
    else:
        caught = [i.context_expr for i in node.items if _called(i.context_expr) == "suppress"]
    return any(
        kind is None or any(_dotted(part) in _CATCHES_LOOKUP for part in ast.walk(kind))
        for kind in caught
    )
