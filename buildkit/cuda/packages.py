"""Tell from a Python package's name, version and requirements which CUDA it is built for."""

import re
from contextlib import suppress
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from buildkit.cuda.releases import projects_numbered_as_cuda

Variant = Literal["cuda", "cpu", "other"]

# As in nvidia-cudnn-cu12, jax-cuda12-plugin, cupy-cuda13x and mxnet-cu112.
_IN_NAME = re.compile(r"-cu(?:da)?(1\d)[\dx]?(?:-|$)")
# As in 2.9.0+cu126, 0.4.25+cuda12.cudnn89 and 2.1.2+pt24cu121.
_IN_LOCAL_VERSION = re.compile(r"cu(?:da)?(9|1\d)")
_OTHER_ACCELERATOR = re.compile(r"rocm|xpu")
_FIRST_WITH_WHEELS = 11


def variant_of(version: Version) -> Variant | None:
    """Return the kind of processor that a local version, such as 2.9.0+cpu, names."""
    local = version.local or ""
    if _IN_LOCAL_VERSION.search(local):
        return "cuda"
    return "cpu" if "cpu" in local else "other" if _OTHER_ACCELERATOR.search(local) else None


def cuda_of_release(name: str, version: Version | None) -> int | None:
    """Return the major release of CUDA that a project's normalised name or its version states."""
    local = (version and version.local) or ""
    if found := _IN_NAME.search(name) or _IN_LOCAL_VERSION.search(local):
        return int(found[1])
    if version and name in projects_numbered_as_cuda() and version.major >= _FIRST_WITH_WHEELS:
        return version.major
    return None


def cuda_of_requirement(wanted: Requirement) -> int | None:
    """Return the oldest major release of CUDA that a requirement admits, if it asks for any."""
    lowest = []
    for each in wanted.specifier:
        if each.operator in ("==", "===", "~=", ">=", ">"):
            with suppress(InvalidVersion):
                lowest.append(Version(each.version.removesuffix(".*")))
    return cuda_of_release(canonicalize_name(wanted.name), max(lowest, default=None))
