"""Walking Python source without recursion, which deep nesting would exhaust."""

import ast
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence

Scope = ast.AST | None
"""A function, or None for the module."""

_CATCHES_LOOKUP = frozenset({"AttributeError", "Exception", "BaseException"})
_LEAVES = (ast.Name, ast.Constant)
_GUARDS = (ast.Try, ast.With)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def walk(source: bytes, words: Sequence[bytes] = ()) -> Iterator[tuple[ast.AST, Scope, bool]]:
    """Each node in source order, with its scope, and whether an AttributeError there is caught.

    If there are `words`, functions that have none of them are passed over.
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


def called(node: ast.AST) -> str:
    """The last part of the name of the function that a call calls."""
    return dotted(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def dotted(node: ast.AST) -> str:
    """An expression's name, such as `self.lib`. One with no name goes by its identity."""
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
        caught = [i.context_expr for i in node.items if called(i.context_expr) == "suppress"]
    return any(
        kind is None or any(dotted(part) in _CATCHES_LOOKUP for part in ast.walk(kind))
        for kind in caught
    )
