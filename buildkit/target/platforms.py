"""Linux platforms: their wheel tags, loaders and distributions, and what each tag guarantees.

The guarantees come from the data that auditwheel publishes. Every audit imports this module, so it
must not import pydantic.
"""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Literal

from buildkit.core.versions import Numbers, version_key

LibcKind = Literal["glibc", "musl"]

TAG_FAMILIES: dict[LibcKind, str] = {"glibc": "manylinux", "musl": "musllinux"}
_LEGACY_NAMES = {5: "manylinux1", 12: "manylinux2010", 17: "manylinux2014"}
_ALIASES = {name: f"manylinux_2_{minor}" for minor, name in _LEGACY_NAMES.items()}
_TAG = re.compile(r"(?:(many|musl)linux_(\d{1,4})_(\d{1,4})|linux)_(\w+)", re.ASCII)
_MUSL_ARCHES = {"armv7l": "armhf", "i686": "i386", "ppc64": "powerpc64", "ppc64le": "powerpc64le"}
_BACKPORT_ARCHES, _BACKPORT_MINORS = ("x86_64", "aarch64"), range(17, 42)  # glibc 2.17 to 2.41
_TAG_ARCHES = {"armv6l": "armv7l", "armv8l": "armv7l", "i386": "i686"}

_SYSTEMS = tomllib.loads(Path(__file__).with_name("distributions.toml").read_text("utf-8"))
_GLIBC_LOADERS: dict[str, str] = _SYSTEMS["glibc_loaders"]
_RELEASES_AHEAD = 4  # "rhel79" is no release, and must not pass for a very new one
DISTRIBUTIONS: dict[LibcKind, dict[str, Numbers]] = {
    kind: {name: version_key(libc) for name, libc in systems.items()}
    for kind, systems in _SYSTEMS["reported"].items()
}
"""The libc of each system that an audit names when it says where a binary runs."""


def standard_loader(libc: LibcKind, arch: str) -> str | None:
    """Return the usual path of the dynamic loader, if the architecture is known."""
    if libc == "musl":
        return f"/lib/ld-musl-{_MUSL_ARCHES.get(arch, arch)}.so.1"
    return _GLIBC_LOADERS.get(arch)


def tag_name(libc: LibcKind, version: Numbers) -> str:
    """Return a platform tag without its architecture, such as manylinux_2_17."""
    return "_".join(map(str, (TAG_FAMILIES[libc], *version[:2])))


def parse_tag(tag: str) -> tuple[LibcKind | None, str, Numbers] | None:
    """Return the libc, architecture and libc version of a Linux platform tag, or None."""
    head, _, rest = tag.partition("_")
    if not (match := _TAG.fullmatch(f"{_ALIASES.get(head, head)}_{rest}")):
        return None
    family, major, minor, arch = match.groups()
    arch = _TAG_ARCHES.get(arch, arch)
    if not family:
        return None, arch, ()
    return "musl" if family == "musl" else "glibc", arch, (int(major), int(minor))


def platform_tags(version: str, arch: str, libc: LibcKind = "glibc") -> list[str]:
    """Return the platform tags that pip accepts on this libc, best first."""
    newest = version_key(version)[1]
    if libc == "musl":
        return [*(f"musllinux_1_{minor}_{arch}" for minor in range(newest, 0, -1)), f"linux_{arch}"]
    tags = []
    for minor in range(newest, min(_LEGACY_NAMES) - 1, -1):
        tags.append(f"manylinux_2_{minor}_{arch}")
        if minor in _LEGACY_NAMES:
            tags.append(f"{_LEGACY_NAMES[minor]}_{arch}")
    return [*tags, f"linux_{arch}"]


def backport_tags(version: str, arch: str) -> tuple[str, ...]:
    """Return the tags of the newer wheels that can be backported to this glibc, nearest first."""
    minor = version_key(version)[1]
    if arch not in _BACKPORT_ARCHES or minor not in _BACKPORT_MINORS:
        return ()
    return tuple(f"manylinux_2_{newer}_{arch}" for newer in _BACKPORT_MINORS if newer > minor)


@dataclass(frozen=True)
class TagPolicy:
    """What every system that one manylinux or musllinux tag covers is sure to have."""

    libc_version: Numbers
    libraries: frozenset[str]
    versions: Mapping[str, frozenset[str]]
    """For each namespace, such as GLIBCXX, the versions that every such system has."""
    unreliable_symbols: Mapping[str, frozenset[str]]
    """For each library, the symbols that only some distributions export."""


@cache
def policies(libc: LibcKind, arch: str) -> list[TagPolicy]:
    """Return auditwheel's policies, oldest first. An architecture with no such wheels has none."""
    return sorted(
        (
            TagPolicy(
                libc_version=tuple(map(int, entry["name"].split("_")[1:])),
                libraries=frozenset(entry["lib_whitelist"]),
                versions={k: frozenset(v) for k, v in entry["symbol_versions"][arch].items()},
                unreliable_symbols={k: frozenset(v) for k, v in entry["blacklist"].items()},
            )
            for entry in json.loads(_policy_file(libc))
            if arch in entry["symbol_versions"]
        ),
        key=lambda policy: policy.libc_version,
    )


def tag_policy(libc: LibcKind, arch: str, version: Numbers) -> TagPolicy:
    """Return the newest policy that this libc meets. No version means the newest of all."""
    known = policies(libc, arch)
    if not known:
        return TagPolicy(version, policies(libc, "x86_64")[-1].libraries, {}, {})
    met = [policy for policy in known if not version or policy.libc_version <= version]
    return met[-1] if met else known[0]


@cache
def _policy_file(libc: LibcKind) -> bytes:
    return files("auditwheel").joinpath("policy", f"{TAG_FAMILIES[libc]}-policy.json").read_bytes()


def libc_of_system(system: str) -> tuple[LibcKind, Numbers] | None:
    """Return the libc of a system such as "RHEL 9" or "ubuntu22.04", or None if it is unknown.

    For a release that the table lacks, this is the libc of the nearest earlier one.
    """
    family, release = _parse_system(system)
    known = sorted(
        (_parse_system(name)[1], kind, version_key(libc))
        for table in (_SYSTEMS["reported"], _SYSTEMS["others"])
        for kind, systems in table.items()
        for name, libc in systems.items()
        if _parse_system(name)[0] == family
    )
    if not known or not release or release[0] > known[-1][0][0] + _RELEASES_AHEAD:
        return None
    # A later release never has an older libc.
    earlier = [(kind, libc) for at, kind, libc in known if at[: len(release)] <= release]
    return earlier[-1] if earlier else None


def _parse_system(system: str) -> tuple[str, Numbers]:
    """Split a system's name, however it is spelled, into its family and its release."""
    name = re.sub(r"(?<!\d)[ :_-]", "", system.strip().lower())
    for spelling, usual in _SYSTEMS["spellings"].items():
        name = re.sub(f"^{spelling}", usual, name)
    family = name.rstrip("0123456789.")
    return family, version_key(name.removeprefix(family))
