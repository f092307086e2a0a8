"""Choose and get the Python that a wheel is built for and tested on."""

import re
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import read_text
from buildkit.core.versions import abi_tag, is_free_threaded, python_number, version_key
from buildkit.network import conda
from buildkit.target.profile import Arch, Profile
from buildkit.toolchain.musl import runtime_versions
from buildkit.toolchain.musl_python import build_python

FIRST_FREE_THREADED = "3.13"


@dataclass(frozen=True)
class TargetPython:
    """An installed CPython. `version` is like 3.12 or 3.14t."""

    version: str
    prefix: Path

    @property
    def executable(self) -> Path:
        return self.prefix / "bin" / f"python{self.version}"

    @property
    def release(self) -> str:
        """Its patch release, such as 3.12.11."""
        header = read_text(min(self.prefix.glob(f"include/python{self.version}*/patchlevel.h")))
        patch = re.findall(r"#define PY_MICRO_VERSION\s+(\d+)", header)[0]
        return f"{python_number(self.version)}.{patch}"

    def sysconfig(self) -> dict[str, str]:
        """Return its sysconfig variables without running it, which a cross build could not."""
        data = min(self.prefix.glob(f"lib/python{self.version}/_sysconfigdata__linux_*.py"))
        variables: dict[str, str] = runpy.run_path(str(data))["build_time_vars"]
        return variables


def choose_python(profile: Profile, requested: str | None = None) -> str:
    """Return the version asked for, else the profile's, else the one that runs buildkit."""
    version = requested or profile.python.version or "{}.{}".format(*sys.version_info)
    if not (match := re.fullmatch(r"(3\.\d+)(?:\.\d+)?(t?)", version.lower(), re.ASCII)):
        raise InputError(
            f"'{version}' is not a Python 3 version.",
            "Write it like 3.12, or like 3.14t for the free-threaded build.",
        )
    if match[2] and version_key(match[1]) < version_key(FIRST_FREE_THREADED):
        raise InputError(
            f"Python {match[1]} has no free-threaded build.",
            f"Choose {FIRST_FREE_THREADED}t or later, or leave out the 't'.",
        )
    return match[1] + match[2]


def get_python(context: Context, version: str, arch: Arch = "x86_64") -> TargetPython:
    """Return conda-forge's CPython, which runs on every glibc that buildkit builds for."""
    number = python_number(version)
    specs = [f"python={number}", f"python_abi {number}.* *_{abi_tag(version)}"]
    return TargetPython(version, conda.environment(context, f"python-{version}", specs, arch=arch))


def get_target_python(context: Context, version: str, profile: Profile) -> TargetPython:
    """Return a CPython for the target's CPU and libc. For musl, it is built from source."""
    if profile.libc.kind == "glibc":
        return get_python(context, version, profile.arch)
    release, native = musl_release(version), get_python(context, version).executable
    prefix = build_python(
        context, release, profile.arch, native=native, free_threaded=is_free_threaded(version)
    )
    return TargetPython(version, prefix)


def own_release(context: Context, version: str, profile: Profile) -> str:
    """Return the Python that a sandbox or a bundle has, as 3.12.11 or 3.14.1t. Nothing is built."""
    is_musl = profile.libc.kind == "musl"
    release = (
        musl_release(version) if is_musl else get_python(context, version, profile.arch).release
    )
    return f"{release}t" if is_free_threaded(version) else release


def musl_release(version: str) -> str:
    """Return the patch release that is built for musl, for a version such as 3.12."""
    releases = {each.rpartition(".")[0]: each for each in runtime_versions("cpython")}
    if python_number(version) not in releases:
        raise InputError(
            f"buildkit has no source of Python {version} to build for musl.",
            f"Choose one of {', '.join(releases)} with --python.",
        )
    return releases[python_number(version)]
