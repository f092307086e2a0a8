"""Copy a project for its test command, so that the test imports the wheel and not the source."""

import filecmp
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import distributions
from itertools import accumulate, chain
from pathlib import Path

from packaging.utils import canonicalize_name

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import remove_tree
from buildkit.core.pyproject import Pyproject
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.system import site_packages

_LARGE_BYTES = 32 << 20
_MANY_FILES = 2000
_NEVER_COPIED = re.compile(r"\.git|__pycache__|.*\.egg-info")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_TEST = re.compile(r"tests?|test_.*\.py|.*_test\.py|(conftest|tests)\.py")
_IMPORT = re.compile(r"(?m)^[ \t]*(?:import|from(?= [\w.]+ import)) (\w+)")
_CODE = (".py", ".pyx", ".so")
_ABSENT = 'raise ModuleNotFoundError(f"No module named {__name__!r} in the wheel", name=__name__)\n'


def copy_project(context: Context, sandbox: Sandbox, project: Path, copy: Path) -> Sandbox:
    """Copy `project` for a test, and return the sandbox in which that copy is complete.

    Large files, and large folders that are output or that git ignores, become links to read-only
    mounts. The cache, environments, sockets and whatever the user cannot read are left out.
    """
    project = project.resolve()
    ignored = {*_ignored_by_git(project), *context.outputs}
    mounts: list[str] = []

    def link(source: Path, place: Path) -> None:
        mounted = f"/linked/{len(mounts)}/{source.name}"
        mounts.extend(["--ro-bind", str(source), mounted])
        place.symlink_to(source if sandbox.weak_loader else mounted)

    def copy_folder(folder: Path, destination: Path) -> None:
        destination.mkdir()
        for source in folder.iterdir():
            place = destination / source.name
            if _NEVER_COPIED.fullmatch(source.name) or source in (context.home, sandbox.temporary):
                continue
            with suppress(PermissionError, FileNotFoundError):
                if source.is_symlink():
                    place.symlink_to(source.readlink())
                elif source.is_file():
                    is_large = source.stat().st_size > _LARGE_BYTES
                    (link if is_large else shutil.copy2)(source, place)
                elif source.is_dir() and not _is_environment(source):
                    is_large = source in ignored and _is_large(source)
                    (link if is_large else copy_folder)(source, place)

    copy_folder(project, copy)
    return replace(sandbox, bubblewrap=sandbox.bubblewrap.with_options(*mounts))


def copy_test_sources(copy: Path, names: Sequence[str], destination: Path) -> None:
    """Put cibuildwheel's `test-sources` from the project's copy into the working folder."""
    for name in names:
        source, place = (copy / name).resolve(), destination / name
        is_mounted = (copy / name).is_symlink() and not source.is_relative_to(copy)
        if not (is_mounted or (source.exists() and source.is_relative_to(copy))):
            raise InputError(
                f"The test needs {name}, which is not in the project.",
                "Correct 'test-sources', or give another test with --test-command.",
            )
        place.parent.mkdir(parents=True, exist_ok=True)
        if is_mounted:
            place.symlink_to(source)
        elif source.is_dir():
            shutil.copytree(source, place, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source, place)


def _ignored_by_git(project: Path) -> set[Path]:
    if not (git := shutil.which("git")):
        return set()
    options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
    listed = process.run([git, "ls-files", *options], cwd=project, env=os.environ)
    names = (each.rpartition("\n")[2] for each in listed.output.split("\0"))  # after any warning
    return {project / each for each in names if each}


def _is_environment(folder: Path) -> bool:
    return any((folder / each).exists() for each in _ENVIRONMENT_MARKS)


def _is_large(folder: Path) -> bool:
    totals = accumulate(each.lstat().st_size for each in folder.rglob("*"))
    return any(count > _MANY_FILES or size > _LARGE_BYTES for count, size in enumerate(totals))


@dataclass(frozen=True)
class _InstalledWheel:
    """One wheel's installed files, relative to site-packages."""

    name: str
    site: Path
    files: Sequence[Path]

    @cached_property
    def imported_names(self) -> set[str]:
        """The top-level names that the wheel's modules import, its own tests aside."""
        modules = (it for it in self.files if it.suffix == ".py" and not _is_test(it))
        code = (self.site.joinpath(each).read_text("utf-8", "replace") for each in modules)
        return {name for each in code for name in _IMPORT.findall(each)}

    def has_source_in(self, source: Path, project: str) -> bool:
        """Whether a package or module of the project is what this wheel was built from.

        A name in common is not enough: some wheels install a `utils` of their own.
        """
        top = _module_name(source)
        code = [it for it in self.files if it.suffix in _CODE and _module_name(it.parts[0]) == top]
        if not _is_code(source):
            return False
        if self.name == canonicalize_name(top) or (code and self.name == project):
            is_regular = source.is_file() or (source / "__init__.py").exists()
            return is_regular or any((source.parent / each).exists() for each in code)
        alike = sum(self._is_made_from(each, source.parent) for each in code)
        return alike > 0 and alike >= len(code) / 2

    def _is_made_from(self, file: Path, root: Path) -> bool:
        """Whether the installed `file` is a copy of one under `root`, or was compiled from one."""
        if file.suffix == ".so":
            return any(root.glob(str(file.with_name(f"{_module_name(file)}.*"))))
        return (root / file).is_file() and filecmp.cmp(root / file, self.site / file, shallow=False)


def hide_sources(
    sandbox: Sandbox, wheels: Collection[str], folder: Path, words: Sequence[str]
) -> None:
    """Take the source of the `wheels`, given by name, out of a copied `folder`, at any depth.

    Python and pytest put a script's folder, the working folder and often `src` before
    site-packages. A package that holds tests, or a file that the command's `words` name, keeps
    those, and gets the wheel's files in place of the rest.
    """
    site = site_packages(sandbox.prefix, sandbox.python)
    installed = [
        _InstalledWheel(name, site, [Path(it) for it in each.files or () if it.parts[0] != ".."])
        for each in distributions(path=[str(site)])
        if (name := canonicalize_name(each.name or "")) in wheels
    ]
    by_top = defaultdict(list)
    for wheel in installed:
        tops = {wheel.name.replace("-", "_"), *(_module_name(it.parts[0]) for it in wheel.files)}
        for top in tops:
            by_top[top].append(wheel)
    paths = [Path(re.sub(r"^.*(=|\})/?|::.*", "", each)).parts for each in words]

    def is_kept(file: Path, root: Path) -> bool:
        is_named = any(parts and file.parts[-len(parts) :] == parts for parts in paths)
        return is_named or _is_test(file.relative_to(root))

    for root in _import_roots(folder):
        project = _project_name(root) or _project_name(root.parent)
        entries = [each for each in root.iterdir() if not _TEST.fullmatch(each.name)]
        owners = {
            entry: wheel
            for entry in entries
            for wheel in by_top[_module_name(entry)]
            if wheel.has_source_in(entry, project)
        }
        # A package that the wheel lacks altogether would make up for that too.
        imported = {name for wheel in owners.values() for name in wheel.imported_names}
        is_all_source = bool(owners) and root.name == "src"
        sources = [
            each
            for each in entries
            if each in owners or ((is_all_source or each.stem in imported) and _is_code(each))
        ]
        for source in sources:
            files = [] if source.is_symlink() else [source, *source.rglob("*")]
            _replace_source(sandbox, source, {each for each in files if is_kept(each, root)})


def _import_roots(folder: Path) -> Iterator[Path]:
    """Yield the folders that could be on sys.path: all but packages and folders of tests."""
    yield folder
    for each in sorted(folder.iterdir()):
        is_folder = each.is_dir() and not each.is_symlink() and not _TEST.fullmatch(each.name)
        if is_folder and (each.name == "src" or not (each / "__init__.py").exists()):
            yield from _import_roots(each)


def _replace_source(sandbox: Sandbox, source: Path, kept: Collection[Path]) -> None:
    """Remove a package or module. If some of its files must stay, put the wheel's around them."""
    site = site_packages(sandbox.prefix, sandbox.python)
    installed = site / source.name
    if not kept:
        remove_tree(source)
    elif source.is_file():
        if installed.is_file():
            shutil.copy(installed, source)
    else:
        for each in [it for it in source.rglob("*") if it.is_symlink() or not it.is_dir()]:
            if each in kept and not os.path.lexists(installed / each.relative_to(source)):
                continue
            each.unlink()
            if each.name == "__init__.py" and not (site / each.relative_to(source.parent)).exists():
                each.write_text(_ABSENT, "utf-8")  # or the folder would be a namespace package
        if installed.is_dir():
            shutil.copytree(installed, source, dirs_exist_ok=True)
        for libraries in site.glob("*.libs"):  # extension modules look for them beside the package
            if not os.path.lexists(place := source.with_name(libraries.name)):
                place.symlink_to(sandbox.prefix_inside / libraries.relative_to(sandbox.prefix))


def _module_name(path: Path | str) -> str:
    return Path(path).name.partition(".")[0]


def _is_test(path: Path) -> bool:
    return any(map(_TEST.fullmatch, path.parts))


def _is_code(path: Path) -> bool:
    """Whether it is a module, or a folder that holds one."""
    return any(each.suffix in _CODE for each in chain([path], path.rglob("*")))


def _project_name(folder: Path) -> str:
    with suppress(InputError, OSError):
        return canonicalize_name(Pyproject.in_folder(folder).name)
    return ""
