"""The table of common C libraries, in recipes/libraries/libraries.toml."""

from collections.abc import Mapping
from functools import cache

from buildkit.core.files import data_folder
from buildkit.core.toml import Table, read_toml


class Library(Table):
    """Where a library comes from, and the names by which a build may ask for it."""

    conda: str
    """Its package on conda-forge."""
    also: tuple[str, ...] = ()
    """The packages that its headers need, and that `conda` does not depend on."""
    conan: str = ""
    """The recipe that builds it where conda-forge does not have it, as for musl."""
    headers: tuple[str, ...] = ()
    """As a source includes them. They may be shell patterns."""
    pkg_config: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    """Those that tell a build how to use it, such as pg_config."""
    links: tuple[str, ...] = ()
    """What follows the linker's -l. With "lib" and ".so" around it, each is a soname's stem."""
    cmake: tuple[str, ...] = ()
    """Its names for find_package."""
    aliases: tuple[str, ...] = ()
    """Its other names, such as that in a pyproject.toml's [external] table."""
    only_if_required: bool = False
    """Whether it is kept from a build that succeeds without it, for its licence or its size."""
    include: tuple[str, ...] = ()
    """Folders in include/ that projects expect the compiler to search."""
    environment: dict[str, str] = {}  # pydantic copies defaults
    """Variables that its `programs` need."""
    paths: dict[str, str] = {}
    """Where the target has the files that it seeks in its prefix, if not in the usual place."""
    bundle: dict[str, tuple[str, ...]] = {}
    """Patterns of the plugins or data that go into the wheel, by the variable that leads the
    library to them. That names the first one's folder, or the file itself if it has no *."""


@cache
def known_libraries() -> Mapping[str, Library]:
    """Return the libraries by their short names."""
    table = read_toml(data_folder("recipes") / "libraries/libraries.toml")
    return {name: Library.model_validate(entry) for name, entry in table.items()}


def library_named(name: str) -> str | None:
    """Return the short name of the library that goes by `name` here or on conda-forge."""
    known = known_libraries().items()
    return next((key for key, it in known if name in (key, it.conda, *it.aliases)), None)
