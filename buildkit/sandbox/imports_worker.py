"""The test for a wheel that has none. It runs on the target's Python, from 3.8 on."""
# ruff: noqa: T201

from __future__ import annotations

import ast
import ctypes
import gc
import importlib
import re
import sys
import traceback
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

_OWN_LOADER = re.compile(
    r"CDLL|cdll|PyDLL|dlopen|load_library|spec_from_file_location|ExtensionFileLoader|load_dynamic"
)
_ABSENT_LIBRARY = re.compile(r"cannot open shared object file|Error loading shared library")


class Contents:
    """What one wheel has installed. Its sources are read only to judge a failure."""

    def __init__(
        self, sources: list[str], tops: list[str], extras: list[str], unavailable: list[str]
    ) -> None:
        """`extras` are optional requirements. Only the sandbox lacks what is `unavailable`."""
        self.sources, self.tops, self.extras, self.unavailable = sources, tops, extras, unavailable

    def texts_with(self, word: str) -> list[str]:
        texts = (Path(each).read_text("utf-8", "replace") for each in self.sources)
        return [text for text in texts if word in text]

    def opens_by_path(self, name: str) -> bool:
        texts = self.texts_with(last := name.rpartition(".")[2])
        is_imported = any(_guards(text, last) for text in texts)
        return not is_imported and any(_OWN_LOADER.search(text) for text in texts)

    def importers(self, name: str) -> list[str]:
        """The modules beside an extension that import it."""
        package, _, last = name.rpartition(".")
        files = (Path(each) for each in self.sources if Path(each).match(_as_glob(package)))
        naming = (each for each in files if _guards(each.read_text("utf-8", "replace"), last))
        return [f"{package}.{each.stem}" for each in naming if not each.stem.startswith("__")]

    def excuses_package(self, name: str, error: BaseException) -> bool:
        lacking = error.name if isinstance(error, ModuleNotFoundError) else None
        if lacking in self.unavailable:
            print(f"{name} was left out, since the sandbox's Python lacks {lacking}.")
        return lacking in (*self.extras, *self.unavailable)

    def can_do_without(self, name: str, error: BaseException) -> bool:
        """Whether the module only lacks something that the wheel treats as optional."""
        if isinstance(error, ModuleNotFoundError):
            return bool(self.extras) and (error.name or name).partition(".")[0] not in self.tops
        story = "".join(traceback.format_exception(type(error), error, None))
        if any(f"{each}: cannot open" in story for each in self.unavailable):
            return True
        if not (isinstance(error, ImportError) and _ABSENT_LIBRARY.search(str(error))):
            return False
        last = name.rpartition(".")[2]
        guarded = [each for text in self.texts_with(last) for each in _guards(text, last)]
        return bool(guarded) and all(guarded)


def _as_glob(package: str) -> str:
    return "/".join(["site-packages", *filter(None, package.split(".")), "*.py"])


def _imported_files() -> set[str]:
    """A package may load its module under another name, and take it out of sys.modules."""
    gc.collect()
    modules = (each for each in gc.get_objects() if type(each) is ModuleType)
    return {str(vars(each).get("__file__")) for each in modules}


def _guards(text: str, name: str) -> list[bool]:
    """For each import of `name`, whether a failure would leave the file itself importable."""

    def visit(node: ast.AST, guarded: bool) -> list[bool]:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            named = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
            return [guarded] if any(name in each.split(".") for each in named) else []
        guarded = guarded or isinstance(node, (ast.Try, ast.FunctionDef))
        return [each for child in ast.iter_child_nodes(node) for each in visit(child, guarded)]

    try:
        return visit(ast.parse(text), False)
    except (SyntaxError, ValueError):
        return []


def _attempt(verb: str, name: str) -> BaseException | None:
    print(verb, name)
    try:
        importlib.import_module(name) if verb == "import" else ctypes.CDLL(name)
    except (Exception, SystemExit) as error:
        return error
    return None


def _import_extension(name: str, files: list[str], contents: Contents) -> BaseException | None:
    if not any("." + Path(each).name.partition(".")[2] in EXTENSION_SUFFIXES for each in files):
        print("import", name)  # it might succeed, with a module in Python that stands in
        return ImportError(f"{files[0]} is not named for this Python: {EXTENSION_SUFFIXES[0]}")
    error = _attempt("import", name)
    if "partially initialized module" in str(error):  # it counts on its importer coming first
        for importer in contents.importers(name):
            _attempt("import", importer)
        error = _attempt("import", name)
    if "does not define module export" in str(error) and contents.opens_by_path(name):
        return _attempt("load", files[0])
    # Two builds of one pybind11 module, of which a program takes one, exclude each other.
    return None if "is already registered" in str(error) else error


def main(
    packages: list[str], extensions: dict[str, list[str]], libraries: list[str], contents: Contents
) -> None:
    if not (packages or extensions or libraries):
        sys.exit("The wheel has nothing to import or load. Give a test of your own with --script.")
    tried = {name: _attempt("import", name) for name in packages if name not in extensions}
    errors = list(tried.values())
    if not all(errors):
        errors = [it for name, it in tried.items() if it and not contents.excuses_package(name, it)]
    imported = _imported_files()
    renamed = [it for it in extensions if it not in sys.modules and imported & {*extensions[it]}]
    outcomes = {
        name: None if name in renamed else _import_extension(name, files, contents)
        for name, files in extensions.items()
    }
    errors += [_attempt("load", file) for file in libraries]
    works = [name for name, error in outcomes.items() if not error]
    for name, error in outcomes.items():
        if isinstance(error, ImportError) and len(extensions) + len(libraries) > 1:
            error = _import_extension(name, extensions[name], contents)  # it may need another first
        if error and works and "." in name and contents.can_do_without(name, error):
            print(f"{name} is optional, and was left out: {error}")
        else:
            errors.append(error)
    for error in filter(None, errors):
        traceback.print_exception(type(error), error, error.__traceback__)
    sys.exit(any(errors) or None)
