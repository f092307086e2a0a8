"""Hash a profile and a recipe as format 1 of the lock file does.

The keys, their order and their defaults are written out, so that no change to the models moves a
stored digest. A new key goes at the end of its table, with the value that older releases implied.
"""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from buildkit.recipe.model import Recipe
from buildkit.target.profile import Profile

PROFILE_KEYS: dict[str, Any] = {
    "extends": None,
    "native": False,
    "arch": "x86_64",
    "cpu": None,
    "libc": {
        "kind": "glibc",
        "version": "",
        "sysroot": None,
        "sdk": None,
        "toolchain": [],
        "interpreter": None,
        "libdir": None,
        "rpath": [],
        "build_version": None,
    },
    "compiler": dict.fromkeys(("family", "version", "cc", "cxx", "rust", "fortran")),
    "python": {"version": None},
    "flags": {"c": [], "cxx": [], "link": []},
    "runtime": {
        "baseline": "manylinux",
        "libraries": [],
        "glibcxx": None,
        "cxxabi": None,
        "gcc": None,
    },
    "gpu": {"compute": [], "driver": None, "cuda": None},
    "limits": {
        "syscalls": None,
        "last_syscall": None,
        "proc": None,
        "dev": None,
        "sysfs": True,
        "pie_only": False,
        "sys": None,
        "status": None,
        "without": [],
    },
}
RECIPE_KEYS: dict[str, Any] = {
    "needs": {
        "compilers": {},
        "cpu": None,
        "tools": [],
        "libraries": [],
        "python": None,
        "memory_mb": 1024,
        "disk_mb": 100,
        "plain_paths": False,
        "runs_tools": False,
    },
    "conan": {"requires": [], "tool_requires": []},
    "cmake": {
        "targets": [],
        "defines": {},
        "openmp_option": None,
        "ccache_ignores": [],
        "environment": {},
        "clones": {},
        "programs": {},
        "commits": {},
    },
    "package": {"files": {}, "command": []},
    "name": None,
    "layouts": [{"project": ".", "cmake": "."}],
    "keep": [],
    "vendored": {},
    "wheel": "project",
    "backend": {"config_settings": {}, "environment": {}},
}
_PATHS = {
    "libc": ("sysroot", "toolchain"),
    "compiler": ("cc", "cxx", "rust", "fortran"),
    "gpu": ("cuda",),
}


def text_digest(*texts: str) -> str:
    return sha256("\n".join(texts).encode(errors="surrogateescape")).hexdigest()


def recipe_digest(recipe: Recipe, patches: Sequence[str]) -> str:
    """Hash the recipe's settings, and the names of those of its patches that apply."""
    return text_digest(_compact(_stated(recipe.model_dump(mode="json"), RECIPE_KEYS)), *patches)


def profile_digest(profile: Profile) -> str:
    return profile_values_digest(profile.model_dump(mode="json"))


def profile_values_digest(values: Mapping[str, Any]) -> str:
    """Hash a profile's JSON, without the paths that differ between machines."""
    stated = _stated(values, PROFILE_KEYS)
    for table in _PATHS.keys() & stated.keys():
        stated[table] = {k: v for k, v in stated[table].items() if k not in _PATHS[table]}
    return text_digest(_compact(stated))


def _stated(value: Any, default: Any) -> Any:
    """Return `value` with only those keys of `default` in which it differs from that."""
    if default and isinstance(default, list):
        return [_stated(each, default[0]) for each in value]
    if not (default and isinstance(default, dict)):
        return value
    return {
        key: stated
        for key, usual in default.items()
        if (stated := _stated(value[key], usual)) != _stated(usual, usual)
    }


def _compact(settings: object) -> str:
    return json.dumps(settings, ensure_ascii=False, separators=(",", ":"))
