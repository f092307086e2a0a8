"""What manylinux and musllinux promise, from the data that auditwheel publishes."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files

Numbers = tuple[int, ...]

TAG_FAMILIES = {"glibc": "manylinux", "musl": "musllinux"}
_DOTTED = re.compile(r"\d{1,9}(\.\d{1,9})*", re.ASCII)


@dataclass(frozen=True)
class Policy:
    libc_version: Numbers
    libraries: frozenset[str]
    versions: Mapping[str, frozenset[str]]
    """For each namespace, such as GLIBCXX, the versions that every such system has."""
    unreliable_symbols: Mapping[str, frozenset[str]]
    """For each library, the symbols that only some distributions export."""


@lru_cache(maxsize=1024)
def numbers(version: str) -> Numbers:
    """(2, 17) for "2.17", and nothing for a name such as "PRIVATE"."""
    return tuple(map(int, version.split("."))) if _DOTTED.fullmatch(version) else ()


def dotted(version: Numbers) -> str:
    return ".".join(map(str, version))


def newest_version(namespace: str, names: Iterable[str]) -> str | None:
    """The number of the newest in `names`, such as GLIBC_2.17, that belongs to `namespace`."""
    prefix = f"{namespace}_"
    found = (numbers(name.removeprefix(prefix)) for name in names if name.startswith(prefix))
    return dotted(max(found, default=())) or None


@cache
def policies(libc: str, arch: str) -> list[Policy]:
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


def policy_for(libc: str, arch: str, version: Numbers) -> Policy:
    """The newest policy that a system with this libc meets. No version means the newest of all."""
    known = policies(libc, arch)
    if not known:
        return Policy(version, policies(libc, "x86_64")[-1].libraries, {}, {})
    met = [policy for policy in known if not version or policy.libc_version <= version]
    return met[-1] if met else known[0]


@cache
def _policy_file(libc: str) -> bytes:
    return files("auditwheel").joinpath("policy", f"{TAG_FAMILIES[libc]}-policy.json").read_bytes()
