"""A Python for the sandbox that lends none of its own libraries to what it loads."""

import shutil
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import UnavailableError
from buildkit.core.files import link_file, link_tree
from buildkit.core.programs import find_patchelf
from buildkit.sandbox.libraries import with_dependencies
from buildkit.toolchain.pythons import TargetPython

PREFIX = "/python"
"""Where the sandbox shows the Python and the packages installed in it."""


def site_packages(prefix: Path, python: str) -> Path:
    return prefix / "lib" / f"python{python}" / "site-packages"


def install_python(context: Context, python: TargetPython, loader: str, prefix: Path) -> None:
    """Put into `prefix` a Python that starts through `loader` and has no packages."""

    def fill(entry: Path) -> None:
        _link_standard_library(python, entry)
        _copy_executable(python, loader, entry / "bin" / python.executable.name)

    key = fingerprint(python.prefix.name, loader)
    link_tree(context.cached("sandbox", f"python-{python.version}-{key}", fill), prefix)
    for alias in ("python", "python3"):
        (prefix / "bin" / alias).symlink_to(python.executable.name)


def _link_standard_library(python: TargetPython, prefix: Path) -> None:
    """Leave out what only came along with conda's Python, such as libgomp and pip."""
    library = site_packages(prefix, python.version).parent
    link_tree(python.prefix / library.relative_to(prefix), library)
    shutil.rmtree(library / "site-packages", ignore_errors=True)
    (library / "site-packages").mkdir()
    if (zones := python.prefix / "share/zoneinfo").is_dir():  # Python 3.8 has none
        link_tree(zones, prefix / "share/zoneinfo")
    binaries = [python.executable, *library.glob("lib-dynload/*.so")]
    needed = {soname for binary in binaries for soname in facts_of(binary).needed}
    for soname, source in with_dependencies(needed, [python.prefix / "lib"]).items():
        link_file(source, prefix / "lib" / soname)


def _copy_executable(python: TargetPython, loader: str, copy: Path) -> None:
    copy.parent.mkdir()
    shutil.copy(python.executable, copy)
    # This turns DT_RPATH, which every library in the process inherits, into DT_RUNPATH.
    patch_program(copy, "--set-rpath", "$ORIGIN/../lib")
    patch_program(copy, "--set-interpreter", loader)


def patch_program(program: Path, *change: str) -> None:
    if not (result := process.run([find_patchelf(), *change, program])).ok:
        raise UnavailableError(
            f"patchelf cannot adapt {program.name} to the sandbox:\n{result.tail(5)}",
            f"Check the free space in {program.parent}.",
        )
