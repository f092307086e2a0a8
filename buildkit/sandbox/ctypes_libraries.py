"""Finding the system libraries that Python code opens by name, and that the target lacks.

No binary names such a library, and importing a package often does not open it yet.
"""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from buildkit.core.files import inside
from buildkit.sandbox.environment import Sandbox
from buildkit.sandbox.interpreter import site_packages
from buildkit.sandbox.system import promised_runtime

_FINDER = "find_library"
_OPENERS = ("CDLL", "PyDLL", "LoadLibrary", "dlopen", _FINDER)
_SONAME = re.compile(r"(?:.*/)?(lib[\w+.-]+?)\.so[.\d]*")
_OTHER_SYSTEM = re.compile(r"(?i)(?<![a-z])(win(32|dows)?|nt|cygwin|darwin|mac_?os|osx)(?![a-z])")
# Parts of libc, the libraries of Windows and macOS, and those of a GPU, which the sandbox lacks.
_NOT_REPORTED = re.compile(
    r"lib(c|m|dl|rt|pthread|util|(lib)?c\..*|msvc.*|\w+32|ntdll|objc|proc|[A-Z][a-z]\w+"
    r"|(cu(da|blas|dnn|fft|file|pti|rand|solver|sparse)|nv|nccl|amd|hip|roc|ze_).*)"
)


def absent_libraries(sandbox: Sandbox, modules: Iterable[Path]) -> dict[str, Path]:
    """Return each such library with a module that opens it. `modules` are in site-packages."""
    site = site_packages(sandbox.prefix, sandbox.python)
    opened = {
        library: module
        for module in modules
        if not _OTHER_SYSTEM.search(str(module))
        for library in _libraries_opened((site / module).read_bytes())
        if not _NOT_REPORTED.fullmatch(library)
    }
    if not opened:
        return {}
    libdir = inside(sandbox.system.root, sandbox.system.libdir)
    present = [each.name for each in (*libdir.iterdir(), *site.rglob("lib*.so*"))]
    present += promised_runtime(sandbox.profile).sonames
    return {
        library: module
        for library, module in opened.items()
        if not any(re.match(rf"{re.escape(library)}[._-]", each) for each in present)
    }


def _libraries_opened(source: bytes) -> set[str]:
    """Return names such as libzbar, for the calls whose argument is a literal or a constant."""
    if not any(each.encode() in source for each in _OPENERS):
        return set()
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(_nodes_for_linux(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    assigned = {ast.unparse(it.targets[0]): it.value for it in nodes if isinstance(it, ast.Assign)}
    libraries = set()
    for call in (each for each in nodes if isinstance(each, ast.Call) and each.args):
        function = ast.unparse(call.func)
        if not function.endswith(_OPENERS):
            continue
        argument = assigned.get(ast.unparse(call.args[0]), call.args[0])
        if isinstance(argument, ast.Constant) and isinstance(name := argument.value, str):
            is_bare = function.endswith(_FINDER) and not re.search(r"/|\.(so|dll|dylib)", name)
            if match := _SONAME.fullmatch(f"lib{name.removeprefix('lib')}.so" if is_bare else name):
                libraries.add(match[1])
    return libraries


def _nodes_for_linux(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a tree, but not the branches that test for Windows or macOS."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and _OTHER_SYSTEM.search(test := ast.unparse(node.test)):
        children = [*(node.body if re.search(r"!=|\bnot\b|linux", test) else node.orelse)]
    for child in children:
        yield from _nodes_for_linux(child)
