"""The Python that a wheel is built for and tested on."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import conda
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import link_tree
from buildkit.targets.profile import Arch, Profile
from buildkit.toolchain import musl
from buildkit.toolchain.compilers import default_compilers
from buildkit.toolchain.runtimes import get_runtime, runtime_versions

_ZONES = "share/zoneinfo"


@dataclass(frozen=True)
class TargetPython:
    version: str
    prefix: Path

    @property
    def executable(self) -> Path:
        return self.prefix / "bin" / f"python{self.version}"


def choose_python(profile: Profile, requested: str | None = None) -> str:
    """The version asked for, else the profile's, else the one that runs buildkit."""
    version = requested or profile.python.version or "{}.{}".format(*sys.version_info)
    if not (match := re.fullmatch(r"(3\.\d+)(\.\d+)?", version, re.ASCII)):
        raise InputError(f"'{version}' is not a Python 3 version.", "Write it like 3.12.")
    return match[1]


def get_python(context: Context, version: str, arch: Arch = "x86_64") -> TargetPython:
    """A CPython that runs on every glibc that buildkit builds for."""
    specs = [f"python={version}", f"python_abi {version}.* *_cp{version.replace('.', '')}"]
    return TargetPython(version, conda.environment(context, f"python-{version}", specs, arch=arch))


def get_target_python(context: Context, version: str, profile: Profile) -> TargetPython:
    """A CPython for the target's CPU and libc."""
    if profile.libc.kind == "glibc":
        return get_python(context, version, profile.arch)
    release, native = musl_release(version), get_python(context, version)
    gcc, sysroot = default_compilers(context), musl.get(context, musl.from_source())
    prefix = get_runtime(
        context,
        "cpython",
        release,
        musl.gcc_variables(gcc, sysroot) | {"BUILD_PYTHON": str(native.executable)},
        built_with=sysroot.identity,
        finish=lambda entry: link_tree(native.prefix / _ZONES, entry / _ZONES),
    )
    return TargetPython(version, prefix)


def musl_release(version: str) -> str:
    """The release that is built for musl, for a version such as 3.12."""
    releases = {each.rpartition(".")[0]: each for each in runtime_versions("cpython")}
    if version not in releases:
        raise InputError(
            f"buildkit has no source of Python {version} to build for musl.",
            f"Choose one of {', '.join(releases)} with --python.",
        )
    return releases[version]
