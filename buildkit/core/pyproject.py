"""Read a project's pyproject.toml. Every part of buildkit that needs the file goes through here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from buildkit.core import files
from buildkit.core.errors import InputError
from buildkit.core.toml import locate, read_toml


@dataclass(frozen=True)
class Pyproject:
    """The contents of a pyproject.toml.

    Each part is checked when it is asked for, and a malformed one raises InputError with its line.
    """

    data: Mapping[str, Any]
    path: Path | None
    """None if the file is inside an archive."""
    downloaded_as: str = ""
    """The project's name, if it was downloaded and so is not the user's to correct."""

    @classmethod
    def read(cls, file: Path) -> "Pyproject":
        """Read the file. One that does not exist counts as empty."""
        return cls(read_toml(file) if file.is_file() else {}, file)

    @classmethod
    def in_folder(cls, folder: Path) -> "Pyproject":
        return cls.read(folder / "pyproject.toml")

    def __str__(self) -> str:
        return f"The pyproject.toml of {name}" if (name := self.downloaded_as) else str(self.path)

    @property
    def name(self) -> str:
        return str(self.table("project").get("name", ""))

    @property
    def version(self) -> str:
        return str(self.table("project").get("version", ""))

    @property
    def requires_python(self) -> str:
        return str(self.table("project").get("requires-python", ""))

    @property
    def dependencies(self) -> list[str] | None:
        """The project's requirements, or None if only its build backend knows them."""
        if not self.table("project") or "dependencies" in self.strings("project", "dynamic"):
            return None
        return self.strings("project", "dependencies")

    @property
    def extras(self) -> dict[str, list[str]]:
        """The requirements of each extra, by its normalized name."""
        keys = ("project", "optional-dependencies")
        return {canonicalize_name(name): self.strings(*keys, name) for name in self.table(*keys)}

    @property
    def group_names(self) -> set[str]:
        """The normalized names of the dependency groups."""
        return set(map(canonicalize_name, self.table("dependency-groups")))

    def group_requirements(self, name: str, read: set[str] | None = None) -> list[str]:
        """Return the requirements of a dependency group, and of the groups that it includes.

        Groups that are in `read` are skipped, and the others are added to it.
        """
        from packaging.dependency_groups import DependencyGroupInclude, DependencyGroupResolver

        read = set() if read is None else read

        # The resolver's own resolve() does not tell which groups it read, and repeats a group each
        # time that it is included, which can take exponential memory.
        def expand(resolver: DependencyGroupResolver, group: str) -> Iterator[str]:
            if (group := canonicalize_name(group)) in read:
                return
            read.add(group)
            items = resolver.lookup(group)
            for item, text in zip(items, resolver.dependency_groups[group], strict=True):
                if isinstance(item, DependencyGroupInclude):
                    yield from expand(resolver, item.include_group)
                else:
                    yield str(text)  # as it is written, since lock files name it so

        table = self.table("dependency-groups")
        for group in table:
            self.strings("dependency-groups", group)
        try:
            return list(expand(DependencyGroupResolver(table), name))
        except RecursionError:
            raise files.too_deep(str(self)) from None
        except ExceptionGroup as errors:
            reason = str(errors.exceptions[0]).partition("\n")[0]
            raise self.error(["dependency-groups"], f"{errors.message}: {reason}.") from None

    def table(self, *keys: str) -> Mapping[str, Any]:
        """Return a nested table, as in table("tool", "uv"). One that is missing is empty."""
        table = self.data
        for key in keys:
            if not isinstance(table := table.get(key, {}), dict):
                raise self.error(keys, f"'{key}' must be a table.")
        return table

    def strings(self, *keys: str) -> list[str]:
        """Return a nested list, with its items as text. One that is missing is empty."""
        if not isinstance(items := self.table(*keys[:-1]).get(keys[-1], []), list):
            raise self.error(keys, f"'{keys[-1]}' must be a list.", "Put it in square brackets.")
        return list(map(str, items))

    def error(self, keys: Sequence[str], cause: str, fix: str = "Correct that line.") -> InputError:
        """Return an error about a key, which names its line if the file is the user's own."""
        where = locate(self.path, keys) if self.path and not self.downloaded_as else self
        return InputError(f"{where}: {cause}", fix)
