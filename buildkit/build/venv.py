"""The Python environment that a project's backend runs in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import pip, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError
from buildkit.core.inputs import Input
from buildkit.toolchain.pythons import TargetPython


@dataclass(frozen=True)
class BuildEnvironment:
    base: TargetPython
    prefix: Path

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def site_packages(self) -> Path:
        return self.prefix / f"lib/python{self.base.version}/site-packages"

    def cmake_defines(self) -> dict[str, str]:
        """Name Python's files one by one: searching its prefix would expose its other libraries."""
        version, base = self.base.version, self.base.prefix
        files = {
            "EXECUTABLE": self.python,
            "INCLUDE_DIR": base / f"include/python{version}",
            "LIBRARY": base / f"lib/libpython{version}.so",
        }
        return {
            f"{package}_{key}": str(path)
            for package in ("Python", "Python3")
            for key, path in files.items()
            if path.exists()
        }


def get_environment(
    context: Context, base: TargetPython, requirements: Collection[str]
) -> BuildEnvironment:
    wanted = sorted(requirements)
    group = pip.group_name("build", wanted)

    def fill(prefix: Path, pins: Sequence[Input] = ()) -> list[Input]:
        context.step("Installing the build requirements")
        result = process.run([base.executable, "-I", "-m", "venv", "--without-pip", prefix])
        if not result.ok:
            raise BuildFailedError(f"Cannot create an environment in {prefix}:\n{result.tail()}")
        python = BuildEnvironment(base, prefix).python
        return pip.install(context, python, wanted, group, pins) if wanted else []

    name = f"python-{base.version}-{fingerprint(base.prefix.name, wanted)}"
    if not wanted:
        return BuildEnvironment(base, context.cached("environments", name, fill))
    return BuildEnvironment(base, context.pinned("environments", name, ("python", group), fill))
