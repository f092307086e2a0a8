"""What manylinux and musllinux promise, from the data that auditwheel publishes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from buildkit.targets.platforms import TAG_FAMILIES, LibcKind
from buildkit.targets.versions import Numbers


@dataclass(frozen=True)
class Policy:
    libc_version: Numbers
    libraries: frozenset[str]
    versions: Mapping[str, frozenset[str]]
    """For each namespace, such as GLIBCXX, the versions that every such system has."""
    unreliable_symbols: Mapping[str, frozenset[str]]
    """For each library, the symbols that only some distributions export."""


@cache
def policies(libc: LibcKind, arch: str) -> list[Policy]:
    """Oldest first. There are none for an architecture that has no such wheels."""
    return sorted(
        (
            Policy(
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


def policy_for(libc: LibcKind, arch: str, version: Numbers) -> Policy:
    """The newest policy that a system with this libc meets. No version means the newest of all."""
    known = policies(libc, arch)
    if not known:
        return Policy(version, policies(libc, "x86_64")[-1].libraries, {}, {})
    met = [policy for policy in known if not version or policy.libc_version <= version]
    return met[-1] if met else known[0]


@cache
def _policy_file(libc: LibcKind) -> bytes:
    return files("auditwheel").joinpath("policy", f"{TAG_FAMILIES[libc]}-policy.json").read_bytes()
