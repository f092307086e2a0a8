"""The Python that a wheel is built for and tested on."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import conda
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.target.profile import Profile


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


def get_python(context: Context, version: str) -> TargetPython:
    """A CPython that runs on every glibc that buildkit builds for."""
    specs = [f"python={version}", f"python_abi {version}.* *_cp{version.replace('.', '')}"]
    return TargetPython(version, conda.environment(context, f"python-{version}", specs))
