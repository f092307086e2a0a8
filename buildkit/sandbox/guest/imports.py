"""The default test: import what each wheel holds, then run its package's check.

It runs on the target's Python, from 3.8 on, and prints each wheel's status as a line of JSON.
"""
# ruff: noqa: T201

from __future__ import annotations

import ast
import ctypes
import gc
import importlib
import json
import linecache
import os
import re
import sys
import traceback
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

RECORD = "buildkit-test: "
"""What each line of JSON starts with."""

_OWN_LOADER = re.compile(
    r"CDLL|cdll|PyDLL|dlopen|load_library|spec_from_file_location|ExtensionFileLoader|load_dynamic"
)
_ABSENT_LIBRARY = re.compile(r"cannot open shared object file|Error loading shared library")


@dataclass
class ImportPlan:
    """What to import and load of one wheel. Its sources are read only to judge a failure."""

    name: str
    packages: list[str]
    extensions: dict[str, list[str]]
    """The files that each compiled module may come from."""
    libraries: list[str]
    sources: list[str]
    optional: list[str]
    """The modules of the packages that only its extras require, in lower case, and tkinter."""
    unavailable: list[str]
    """Libraries that only the sandbox lacks, and modules that exist only inside a program."""
    check: str
    """The source of the package's check, if it has one."""
    gaps: list[str]
    """A sentence for each thing that the test leaves unproved."""

    def lacks_optional_module(self, error: BaseException) -> bool:
        """Whether the error is about a module that only one of the wheel's extras requires."""
        lacking = error.name if isinstance(error, ModuleNotFoundError) else None
        return (lacking or "").lower().replace(".", "_") in self.optional

    def sources_with(self, word: str) -> list[str]:
        texts = (Path(each).read_text("utf-8", "replace") for each in self.sources)
        return [text for text in texts if word in text]

    def opens_by_path(self, name: str) -> bool:
        """Whether the wheel loads this extension by its path, and never imports it."""
        texts = self.sources_with(last := name.rpartition(".")[2])
        is_imported = any(_guards(text, last) for text in texts)
        return not is_imported and any(_OWN_LOADER.search(text) for text in texts)

    def importers(self, name: str) -> list[str]:
        """Return the modules beside an extension that import it."""
        package, _, last = name.rpartition(".")
        files = (Path(each) for each in self.sources if Path(each).match(_as_glob(package)))
        naming = (each for each in files if _guards(each.read_text("utf-8", "replace"), last))
        return [f"{package}.{each.stem}" for each in naming if not each.stem.startswith("__")]

    def is_untestable(self, name: str, error: BaseException) -> bool:
        """Whether a package only lacks a module of the wheel's own program. Notes the gap."""
        lacking = error.name if isinstance(error, ModuleNotFoundError) else None
        if lacking in self.unavailable:
            self.gaps.append(f"{name} was left out, since the sandbox's Python lacks {lacking}.")
        return lacking in self.unavailable

    def can_do_without(self, name: str, error: BaseException) -> bool:
        """Whether the module only lacks something that the wheel treats as optional."""
        if isinstance(error, ModuleNotFoundError):
            return self.lacks_optional_module(error)
        text = "".join(traceback.format_exception(type(error), error, None))
        if any(f"{each}: cannot open" in text for each in self.unavailable):
            return True
        if not (isinstance(error, ImportError) and _ABSENT_LIBRARY.search(str(error))):
            return False
        last = name.rpartition(".")[2]
        guarded = [each for text in self.sources_with(last) for each in _guards(text, last)]
        return bool(guarded) and all(guarded)


def _as_glob(package: str) -> str:
    return "/".join(["site-packages", *filter(None, package.split(".")), "*.py"])


def _imported_files() -> set[str]:
    """Return the file of every loaded module, even of one that was taken out of sys.modules."""
    gc.collect()
    modules = (each for each in gc.get_objects() if type(each) is ModuleType)
    return {str(vars(each).get("__file__")) for each in modules}


def _guards(text: str, name: str) -> list[bool]:
    """Return, for each import of `name` in the source `text`, whether it is guarded.

    An import inside `try` or a function is: its failure leaves the file itself importable.
    """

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
    """Import a module or load a library, as `verb` says, and return any error."""
    print(verb, name)
    try:
        importlib.import_module(name) if verb == "import" else ctypes.CDLL(name)
    except (Exception, SystemExit) as error:
        return error
    return None


def _import_extension(name: str, files: list[str], plan: ImportPlan) -> BaseException | None:
    """Import one extension module, and return the error if that cannot be done."""
    if not any("." + Path(each).name.partition(".")[2] in EXTENSION_SUFFIXES for each in files):
        print("import", name)  # it might succeed, with a module in Python that stands in
        return ImportError(f"{files[0]} is not named for this Python: {EXTENSION_SUFFIXES[0]}")
    error = _attempt("import", name)
    if "partially initialized module" in str(error):  # it counts on its importer coming first
        for importer in plan.importers(name):
            _attempt("import", importer)
        error = _attempt("import", name)
    if "does not define module export" in str(error) and plan.opens_by_path(name):
        return _attempt("load", files[0])
    # Two builds of one pybind11 module, of which a program takes one, exclude each other.
    return None if "is already registered" in str(error) else error


def _import_wheel(plan: ImportPlan, *, is_one_of_several: bool) -> list[BaseException]:
    """Import or load each part of a wheel, and return the errors that nothing excuses."""
    extensions, libraries = plan.extensions, plan.libraries
    tried = {name: _attempt("import", name) for name in plan.packages if name not in extensions}
    errors = list(tried.values())
    if not all(errors):
        errors = [it for it in errors if it and not plan.lacks_optional_module(it)]
    if is_one_of_several or plan.check or not all(tried.values()):
        failed = ((name, it) for name, it in tried.items() if it in errors)
        errors = [it for name, it in failed if it and not plan.is_untestable(name, it)]
    pending = [name for name in extensions if name not in sys.modules]
    imported = _imported_files() if pending else set()
    renamed = [name for name in pending if imported & {*extensions[name]}]
    outcomes = {
        name: None if name in renamed else _import_extension(name, files, plan)
        for name, files in extensions.items()
    }
    errors += [_attempt("load", file) for file in libraries]
    works = [name for name, error in outcomes.items() if not error]
    for name, error in outcomes.items():
        if isinstance(error, ImportError) and len(extensions) + len(libraries) > 1:
            error = _import_extension(name, extensions[name], plan)  # it may need another first
        if error and works and "." in name and plan.can_do_without(name, error):
            print(f"{name} is optional, and was left out: {error}")
        else:
            errors.append(error)
    return [error for error in errors if error]


def _is_changed_api(error: Exception, file: str) -> bool:
    """Whether the package refused what the check in `file` asked, as another release may.

    A name that is missing inside the package, or an error while it is imported, is its own fault.
    """
    frames = traceback.extract_tb(error.__traceback__)[1:]
    inner = {it.name for it in frames if it.filename != file and "importlib" not in it.filename}
    if "<module>" in inner:
        return False
    is_missing = isinstance(error, (AttributeError, ModuleNotFoundError))
    if is_missing or str(error).startswith("cannot import name"):
        return inner <= {"__getattr__"}
    return isinstance(error, (TypeError, NotImplementedError, Warning)) or type(error) is ValueError


def _run_check(plan: ImportPlan) -> str:
    """Run the package's check, and return the wheel's status."""
    print("check", plan.name)
    file = f"check of {plan.name}"
    linecache.cache[file] = (0, None, plan.check.splitlines(keepends=True), file)
    try:
        exec(compile(plan.check, file, "exec", dont_inherit=True), {"__name__": "__main__"})
    except Exception as error:
        if _is_changed_api(error, file) or plan.lacks_optional_module(error):
            print(f"The {file} does not fit this release: {type(error).__name__}: {error}")
            return "imported"
        traceback.print_exc()
        if isinstance(error, AssertionError):
            print(f"{plan.name} computed a wrong result.", file=sys.stderr)
        return "failed"
    return "computed"


def main(wheels: list[ImportPlan]) -> None:
    """Import all the wheels before any check runs, since they must work together."""
    if not any(each.packages or each.extensions or each.libraries for each in wheels):
        sys.exit(
            "The wheel has nothing to import or load. Give a test of your own: --test-command for "
            "a build, or --script for 'buildkit test'."
        )
    output, statuses = os.dup(1), {}  # a package may replace or close sys.stdout

    def record(wheel: ImportPlan, status: str) -> None:
        statuses[wheel.name] = status
        fields = {"name": wheel.name, "status": status, "gaps": wheel.gaps}
        os.write(output, f"{RECORD}{json.dumps(fields)}\n".encode())

    # A wheel counts as failed until its step returns, so that a crash names the right one.
    for wheel in wheels:
        record(wheel, "failed")
        errors = _import_wheel(wheel, is_one_of_several=len(wheels) > 1)
        for error in errors:
            traceback.print_exception(type(error), error, error.__traceback__)
        os.write(output, "".join(f"{gap}\n" for gap in wheel.gaps).encode(errors="replace"))
        record(wheel, "failed" if errors else "imported")
    for wheel in wheels:
        if wheel.check and statuses[wheel.name] == "imported":
            record(wheel, "failed")
            record(wheel, _run_check(wheel))
    os.write(output, f"{RECORD}null\n".encode())  # the end was reached
    sys.exit("failed" in statuses.values() or None)
