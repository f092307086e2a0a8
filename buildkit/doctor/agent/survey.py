"""Gather the facts about this Python, its machine and each package. `answer` is the entry point."""

from __future__ import annotations

import ast
import base64
import ctypes
import importlib.util
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from buildkit.doctor.agent.disk import Disk, is_file, real
from buildkit.doctor.agent.installers import Install, Installers, prefixes, unique
from buildkit.doctor.agent.isolation import Import, isolated
from buildkit.doctor.agent.loader import NEEDED, SONAME, Loader

_SHARED_OBJECT = re.compile(r".+\.so(\.\d+)*")

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def answer(request: dict[str, Any]) -> str:
    """Return the `Survey` as JSON. `details` adds what the audit needs: ELF tables and sources."""
    disk = Disk()
    glibc = _glibc()
    installers, loader = Installers(disk), Loader(disk, is_glibc=bool(glibc))
    packages = []
    binaries: set[Path] = set()
    examined = [
        PackageInspector(wanted, disk, installers, loader) for wanted in request["packages"]
    ]
    imports = [package.start_import(request["import_seconds"]) for package in examined]
    for index, package in enumerate(examined):
        facts = package.describe(request["load_seconds"], imports[index])
        packages.append(facts)
        if request["details"]:
            facts["sources"] = package.sources()
            binaries.update(map(Path, facts["links"]))
            binaries.update(Path(copy["path"]) for copy in facts.get("copies", ()))
            binaries.update(shadow["own"] for shadow in facts["shadows"])
            binaries.update(k[2] for links in facts["links"].values() for k in links if k[2])
    watched = reversed(installers.distributions(request["watched"]))
    survey = {
        "python": sys.executable,
        "python_version": platform.python_version(),
        "arch": platform.machine(),
        "glibc": glibc,
        "cpu_flags": _cpu_flags(disk),
        "driver": _driver(disk, loader),
        "versions": {each.name: each.version for each in watched},
        "packages": packages,
        "extracts": {str(binary): loader.tables(binary).extract() for binary in binaries},
        "unreadable": disk.unreadable,
    }
    return json.dumps(survey, default=str)


class PackageInspector:
    """Gathers the facts of `survey.InstalledPackage` for one package."""

    def __init__(
        self, wanted: dict[str, Any], disk: Disk, installers: Installers, loader: Loader
    ) -> None:
        self._wanted, self._disk, self._installers, self._loader = wanted, disk, installers, loader
        self._distributions = distributions = installers.distributions(wanted["distributions"])
        self._module = wanted["module"] or _first_module(distributions)
        self._folder = _folder_of(self._module)
        from_conda = installers.conda_packages([*wanted["distributions"], *wanted["conda"]])
        from_conda = [each for each in from_conda if self._is_in_reach(each)]
        # conda edits files after pip has recorded them, so its own record replaces their RECORD.
        self._installs = from_conda + [
            each for each in distributions if not self._came_with(each, from_conda)
        ]

    def start_import(self, seconds: float) -> Import | None:
        is_there = self._folder if self._wanted["library"] else self._module
        return Import(self._module, seconds) if is_there else None

    def describe(self, seconds: float, importing: Import | None) -> dict[str, Any]:
        installs = [self._describe_install(install) for install in self._installs]
        facts: dict[str, Any] = {
            "name": self._wanted["name"],
            "module": self._module,
            "folder": str(self._folder) if self._folder else None,
            "installs": installs,
        }
        if self._wanted["library"]:
            facts["copies"] = self._describe_copies(self._wanted["library"], seconds)
            roots = [Path(copy["path"]) for copy in facts["copies"] if copy["chosen"]]
        else:
            roots = self._root_binaries()
        if self._distributions:
            facts["dependencies"] = self._installers.dependencies(self._distributions[0].record)
        loaded: list[str] = []
        if importing:
            outcome = importing.outcome()
            facts.update(self._describe_import(outcome))
            loaded = outcome["loaded"]
            # It may be a dependency's module that does not load.
            if _SHARED_OBJECT.fullmatch(outcome["place"] or ""):
                roots = list(dict.fromkeys([*roots, Path(outcome["place"])]))
        imported = self._loader.by_soname(map(Path, loaded))
        facts["links"] = {str(root): self._loader.links(root, imported) for root in roots}
        links = (link for each in facts["links"].values() for link in each)
        facts["shadows"] = self._loader.shadows(links, self._binaries(), imported)
        return facts

    def sources(self) -> dict[str, str]:
        """Return the Python files in base64, if any of them uses ctypes."""
        if not self._folder:
            return {}
        files = (file for file in self._disk.below(self._folder) if file.suffix == ".py")
        texts = {
            str(file.relative_to(self._folder.parent)): self._disk.read(file) for file in files
        }
        if not any(b"ctypes" in text for text in texts.values()):
            return {}
        return {name: base64.b64encode(text).decode() for name, text in texts.items()}

    def _module_folder(self, install: Install) -> Path | None:
        folders = (file.parent for file in install.files if file.name == "__init__.py")
        return min(
            (f for f in folders if f.name == self._module), key=lambda f: len(f.parts), default=None
        )

    def _is_in_reach(self, install: Install) -> bool:
        """Return False for a module in another environment, which this Python cannot import."""
        folder = self._module_folder(install)
        return folder is None or folder.parent in unique(map(Path, sys.path))

    def _came_with(self, distribution: Install, from_conda: list[Install]) -> bool:
        """Return whether one of the conda packages has installed the distribution."""
        marker = distribution.record / "INSTALLER"
        for package in from_conda:
            if marker in package.files:
                return not package.differs(marker, self._disk)
            if any(distribution.record in (file, file.parent) for file in package.files):
                return distribution.installer == "conda" or not is_file(marker)
        return False

    def _describe_install(self, install: Install) -> dict[str, Any]:
        checked = [
            file
            for file in install.files
            if file.suffix != ".pyc" and not file.parent.name.endswith((".dist-info", ".egg-info"))
        ]
        differing = [file for file in checked if install.differs(file, self._disk)]
        module = self._module_folder(install)
        is_editable = not module and install.record.suffix != ".json"
        return {
            **install.describe(),
            "has_module": bool(module) or is_editable,
            "is_imported": bool(self._folder) and (is_editable or module == self._folder),
            "changed": [str(file) for file in differing if is_file(file)],
            "missing": [str(file) for file in differing if not is_file(file)],
        }

    def _describe_copies(self, library: dict[str, Any], seconds: float) -> list[dict[str, Any]]:
        order = _search_order(self._folder, library, seconds) if self._folder else []
        places = _find_copies(self._module, library["file"], self._disk, self._loader)
        copies = []
        for path in dict.fromkeys([*order, *places]):
            owner = self._installers.owner(path, self._installs)
            copies.append(
                {
                    "path": str(path),
                    "place": places.get(path, "the package's own search path"),
                    "sha256": self._disk.digest(path),
                    "owner": owner.describe() if owner else None,
                    "intact": owner is not None and not owner.differs(path, self._disk),
                    "searched": path in order,
                    "chosen": False,
                    **_load(path, library["version_function"], seconds),
                }
            )
        if order:
            # The package survives only a clean refusal by the loader.
            tried = copies[: len(order) if library["tries_next"] else 1]
            taken = (copy for copy in tried if not str(copy["failure"]).startswith("OSError"))
            next(taken, tried[0])["chosen"] = True
        return copies

    def _describe_import(self, outcome: dict[str, Any]) -> dict[str, Any]:
        place = outcome["place"]
        culprit = self._installers.owner(Path(place), self._installs) if place else None
        return {
            "import_failure": None if outcome["timed_out"] else outcome["failure"],
            "import_timed_out": outcome["timed_out"],
            "import_place": place,
            "import_culprit": culprit.describe() if culprit else None,
        }

    def _binaries(self) -> list[Path]:
        files = {file for install in self._installs for file in install.files}
        return sorted(f for f in files if _SHARED_OBJECT.fullmatch(f.name) and is_file(f))

    def _root_binaries(self) -> list[Path]:
        """Return the package's binaries that none of its others needs."""
        binaries = self._binaries()
        names = {binary: self._loader.tables(binary).names for binary in binaries}
        needed = {name for each in names.values() for name in each[NEEDED]}
        return [b for b in binaries if needed.isdisjoint([b.name, *names[b][SONAME]])]


def _first_module(distributions: list[Install]) -> str:
    """Return the top-level module that is named like the distribution, or else the first."""
    for each in distributions:
        site = each.record.parent
        code = (f for f in each.files if f.suffix in (".py", ".so") and site in f.parents)
        tops = sorted({file.relative_to(site).parts[0].partition(".")[0] for file in code})
        own_name = each.name.replace("-", "_")
        public = [top for top in tops if top.isidentifier() and not top.startswith("_")]
        return own_name if own_name in tops or not public else public[0]
    return ""


def _folder_of(module: str) -> Path | None:
    """Find a package without importing it. A folder with no `__init__.py` is only a leftover."""
    spec = importlib.util.find_spec(module) if module.isidentifier() else None
    if spec and spec.origin and Path(spec.origin).name == "__init__.py":
        return real(Path(spec.origin).parent.parent) / Path(spec.origin).parent.name
    return None


def _glibc() -> str | None:
    try:
        version = re.search(r"\d+\.\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (ValueError, OSError):
        return None
    return version[0] if version else None


def _cpu_flags(disk: Disk) -> list[str]:
    flags = re.search(r"^flags\s*:(.*)", disk.text(Path("/proc/cpuinfo")), re.MULTILINE)
    return flags[1].split() if flags else []


def _driver(disk: Disk, loader: Loader) -> str | None:
    """Return the NVIDIA driver's version: that of libcuda, which may be newer than the kernel's."""
    library = loader.find("libcuda.so.1", loader.library_path)
    kernel = disk.text(Path("/proc/driver/nvidia/version"))
    version = re.search(
        r"\b\d{3}\.\d+(\.\d+)?", f"{real(library).name if library else ''} {kernel}"
    )
    return version[0] if version else None


def _search_order(folder: Path, library: dict[str, Any], seconds: float) -> list[Path]:
    """Return the copies that the package would try. Its releases differ, so it is asked."""
    paths = None
    if library["finder"]:
        file, functions = folder / library["finder"]["file"], library["finder"]["functions"]
        paths, _ = isolated(lambda: _ask_finder(file, functions), seconds)
    if paths is None:
        paths = [folder / each / library["file"] for each in library["folders"]]
    return unique(filter(is_file, map(Path, paths)))


def _find_copies(module: str, name: str, disk: Disk, loader: Loader) -> dict[Path, str]:
    """Return each copy, with the kind of place where it lies."""
    is_copy = re.compile(re.escape(name) + r"(\.\d+)*").fullmatch
    found: dict[Path, str] = {}
    for place, files in _places(module, disk, loader):
        for file in files:
            if is_copy(file.name) and is_file(file):
                found.setdefault(real(file), place)
    return found


def _load(copy: Path, version_function: str | None, seconds: float) -> dict[str, Any]:
    """Load a copy in a child process, and return its version or how it failed."""

    def attempt() -> str | None:
        library = ctypes.CDLL(str(copy))
        if not version_function or not hasattr(library, version_function):
            return None
        parts = [ctypes.c_int() for _ in range(3)]
        library[version_function](*map(ctypes.byref, parts))
        return ".".join(str(part.value) for part in parts)

    version, failure = isolated(attempt, seconds)
    return {"reported_version": version, "failure": failure}


def _places(module: str, disk: Disk, loader: Loader) -> Iterator[tuple[str, list[Path]]]:
    for folder in unique(map(Path, sys.path)):
        yield "sys.path", disk.entries(folder)
        if folder / module in disk.entries(folder):
            yield "sys.path", disk.below(folder / module)
    for prefix in prefixes():
        if (prefix / "conda-meta") in disk.entries(prefix):
            place = "the conda prefix"
        else:
            place = "sys.prefix" if prefix == real(Path(sys.prefix)) else "sys.base_prefix"
        # Old releases installed their library as a data file, in a folder named after them.
        for name in ("lib", "lib64", "bin", module):
            yield place, disk.entries(prefix / name)
    for folder in loader.library_path:
        yield "LD_LIBRARY_PATH", disk.entries(folder)
    yield "ld.so.cache", loader.cached


def _ask_finder(file: Path, functions: list[str]) -> list[str]:
    """Call the package's finder. Only its file's definitions are run: an import takes seconds."""
    tree = ast.parse(file.read_bytes())
    tree.body = [
        statement
        for statement in tree.body
        if isinstance(statement, _DEFINITIONS)
        or not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    ]
    namespace: dict[str, Any] = {"__file__": str(file), "__name__": file.stem}
    exec(compile(tree, str(file), "exec"), namespace)
    finder = next(namespace[name] for name in functions if name in namespace)
    try:
        return [str(path) for path in finder()]
    except NameError:
        raise  # it needs something that was left out
    except Exception:
        return []  # its way of saying that there is no copy
