"""Talk to Python package indexes: find files, resolve for a target, and install."""

from buildkit.index.request import Request, group_name
from buildkit.index.resolve import cached_packages
from buildkit.index.sdists import fetch_sdist

__all__ = ["Request", "cached_packages", "fetch_sdist", "group_name"]
