"""Releases of CPython: which of them install a wheel, find a module and export a symbol."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from buildkit.audit.findings import rows
from buildkit.binary.wheel import Wheel
from buildkit.core.versions import allows_python
from buildkit.target.platforms import LibcKind

_RELEASE = re.compile(r"3\.(\d{1,3})(?:\.\d+)?(t?)", re.ASCII)
_ABI = re.compile(r"cp3(\d{1,3})(t?)[dmu]*", re.ASCII)
_SUFFIX = re.compile(r"\.cpython-3(\d{1,3})(t?)[dmu]*(?:-(\w+)-linux-(gnu|musl)\w*)?\.so", re.ASCII)
_INTERPRETER = re.compile(r"(py|cp)3(\d{0,3})", re.ASCII)
_TRIPLET_ARCHES = {"armv7l": "arm", "i686": "i386", "ppc64": "powerpc64", "ppc64le": "powerpc64le"}
_NAMES_MUSL_SINCE = 11  # earlier ones said "gnu" on musl, unless a distribution patched them
_ABI3T_SINCE = 15
STABLE_SUFFIXES = (".abi3.so", ".abi3t.so")


@dataclass(frozen=True, order=True)
class Python:
    """A minor release of CPython 3, with or without the GIL."""

    minor: int
    free_threaded: bool = False

    def __str__(self) -> str:
        return f"3.{self.minor}{'t' * self.free_threaded}"

    @staticmethod
    def named(version: str) -> "Python | None":
        """Parse a version such as 3.12, 3.12.4 or 3.14t."""
        return _matched(_RELEASE.fullmatch(version.lower()))

    @staticmethod
    def of_suffix(suffix: str) -> "Python | None":
        """Return the release that a module's suffix names, if it names one."""
        return _matched(_SUFFIX.fullmatch(suffix))

    def accepts(self, wheel: Wheel) -> bool:
        """Whether one of the wheel's tags suits it, whatever the platform."""
        return any(self._accepts(*tag.split("-")[:2]) for tag in wheel.name.tags)

    def _accepts(self, interpreter: str, abi: str) -> bool:
        if not (match := _INTERPRETER.fullmatch(interpreter)):
            return False
        minor = int(match[2] or 0)
        if abi == "none":
            return minor <= self.minor if match[1] == "py" else minor == self.minor
        if abi in ("abi3", "abi3t"):
            return minor <= self.minor and self.free_threaded == (abi == "abi3t")
        return self == _matched(_ABI.fullmatch(abi))

    def finds(self, suffix: str, arch: str, libc: LibcKind) -> bool:
        """Whether it can import a file whose name ends so, from the first dot on."""
        if suffix == ".abi3t.so":
            return self.minor >= _ABI3T_SINCE
        if suffix in (".so", ".abi3.so"):
            return suffix == ".so" or not self.free_threaded
        match = _SUFFIX.fullmatch(suffix)
        if not match or _matched(match) != self:
            return False
        is_either = libc == "musl" and self.minor < _NAMES_MUSL_SINCE
        same_libc = is_either or (match[4] == "musl") == (libc == "musl")
        return same_libc and match[3] == _TRIPLET_ARCHES.get(arch, arch)

    def suffix(self, arch: str, libc: LibcKind) -> str:
        """Return the suffix that its extension modules have on a platform."""
        system = "musl" if libc == "musl" and self.minor >= _NAMES_MUSL_SINCE else "gnu"
        triplet = f"{_TRIPLET_ARCHES.get(arch, arch)}-linux-{system}{'eabihf' * (arch == 'armv7l')}"
        return f".cpython-{str(self).replace('.', '')}{'m' * (self.minor < 8)}-{triplet}.so"

    @property
    def is_known(self) -> bool:
        """Whether the table of symbols covers this release."""
        return self in _exports()[0]

    def lacks(self, symbols: Iterable[str]) -> list[str]:
        """Return the symbols that it does not export. The release must be `is_known`."""
        releases, signs = _exports()
        place = releases[self]
        return [name for name in symbols if name not in signs or signs[name][place] != "+"]


def pythons_exporting(symbol: str) -> list[Python]:
    """Return the known releases that export a symbol."""
    return [release for release in _exports()[0] if not release.lacks([symbol])]


def pythons_installing(wheel: Wheel) -> list[Python]:
    """Return the releases that a wheel is for: known ones, and any that its tags name."""
    abis = wheel.name.abi.lower().split(".")
    if named := sorted(filter(None, (_matched(_ABI.fullmatch(abi)) for abi in abis))):
        return named
    # A wheel that says nothing of threads is not held to work without the GIL.
    releases = [r for r in _exports()[0] if "abi3t" in abis or not r.free_threaded]
    releases = [release for release in releases if release.accepts(wheel)]
    if not (required := wheel.metadata.requires_python):
        return releases
    return [r for r in releases if allows_python(required, f"3.{r.minor}", any_patch=True)]


def format_ranges(releases: list[Python]) -> str:
    """Return text such as "3.9 to 3.11, 3.14".

    A free-threaded build is named only if the usual build of that release is not in the list.
    """
    groups: list[list[Python]] = []
    for release in sorted(
        r for r in releases if not r.free_threaded or Python(r.minor) not in releases
    ):
        if groups and groups[-1][-1] == Python(release.minor - 1, release.free_threaded):
            groups[-1].append(release)
        else:
            groups.append([release])
    return ", ".join(f"{each[0]} to {each[-1]}" if each[1:] else str(each[0]) for each in groups)


def _matched(match: re.Match[str] | None) -> Python | None:
    return Python(int(match[1]), bool(match[2])) if match else None


@cache
def _exports() -> tuple[dict[Python, int], dict[str, str]]:
    """Return each release's column in the table, and each symbol's row of + and - signs."""
    (header, _), *table = rows("python-symbols.txt")
    releases = filter(None, map(Python.named, header.split(",")))
    signs = {name: row[0] for row in table for name in row[1:]}
    return {release: place for place, release in enumerate(releases)}, signs
