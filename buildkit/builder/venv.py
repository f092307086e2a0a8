"""The Python environment that a project's backend runs in."""

import runpy
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import file_digest
from buildkit.core.inputs import Input
from buildkit.packages import Request, cached_packages
from buildkit.toolchain.pythons import TargetPython

if TYPE_CHECKING:
    from buildkit.packages.resolution import Resolution


@dataclass(frozen=True)
class Venv:
    base: TargetPython
    prefix: Path
    target: TargetPython | None = None
    """In a cross build, the Python that the wheel is for."""

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def site_packages(self) -> Path:
        return self.prefix / f"lib/python{self.base.version}/site-packages"

    def cmake_defines(self) -> dict[str, str]:
        """Name Python's files one by one: searching its prefix would expose its other libraries."""
        version, base = self.base.version, (self.target or self.base).prefix
        places = (
            f"{top}/lib/libpython{version}.{kind}"
            for top in (base, self.prefix)
            for kind in ("so", "a")
        )
        files = {
            "EXECUTABLE": self.python,
            "INCLUDE_DIR": base / f"include/python{version}",
            "LIBRARY": next(filter(Path.exists, map(Path, places)), None),
        }
        values = {key: str(path) for key, path in files.items() if path and path.exists()}
        if self.target:  # for a project that looks for no interpreter
            values["SOABI"] = built_with(self.target)["SOABI"]
        defines = {
            f"{package}_{key}": value
            for package in ("Python", "Python3")
            for key, value in values.items()
        }
        # Or FindPython would not ask our interpreter, and leave out the modules' suffix.
        return defines | ({"CMAKE_POLICY_DEFAULT_CMP0190": "NEW"} if self.target else {})


def get_venv(context: Context, base: TargetPython, requirements: Collection[str]) -> Venv:
    wanted = sorted(requirements)
    request = Request("build", tuple(wanted), base.version, base.executable)
    # From 3.15 on, conda-forge's Python comes without its library.
    library = f"lib/libpython{base.version}"
    stand_ins = [] if (base.prefix / f"{library}.so").exists() else [f"{library}.a"]

    def fill(prefix: Path, resolution: "Resolution | None" = None) -> list[Input]:
        result = process.run([base.executable, "-I", "-m", "venv", "--without-pip", prefix])
        if not result.ok:
            raise BuildFailedError(f"Cannot create an environment in {prefix}:\n{result.tail()}")
        if stand_ins:
            # CMake's "Development" insists on the file, but a module takes those symbols from
            # the interpreter, so an empty archive will do.
            (prefix / stand_ins[0]).write_text("!<arch>\n")
        venv = Venv(base, prefix)
        inputs = sorted(_install(venv, request, resolution)) if resolution else []
        if inputs:
            context.note(f"Using {', '.join(f'{it.name} {it.version}' for it in inputs)}.")
        return inputs

    name = f"python-{base.version}-{fingerprint(base.prefix.name, wanted, *stand_ins)}"
    if not wanted:
        return Venv(base, context.cached("environments", name, fill))
    return Venv(base, cached_packages(context, "environments", name, request, fill))


def _install(venv: Venv, request: Request, resolution: "Resolution") -> Iterator[Input]:
    files = resolution.fetch()
    resolution.install(venv.python)
    for installed in distributions(path=[str(venv.site_packages)]):
        if (name := canonicalize_name(installed.name)) in files:
            digest = file_digest(file) if (file := files[name]) else ""
            yield Input("python", request.group, name, installed.version, digest)


def built_with(python: TargetPython) -> dict[str, str]:
    data = min(python.prefix.glob(f"lib/python{python.version}/_sysconfigdata__linux_*.py"))
    variables: dict[str, str] = runpy.run_path(str(data))["build_time_vars"]
    return variables
