"""The one way to Python indexes: finding files, resolving for a target, and installing."""

from buildkit.index.request import Given, Request, group_name
from buildkit.index.resolve import cached_packages
from buildkit.index.sdists import fetch_sdist

__all__ = ["Given", "Request", "cached_packages", "fetch_sdist", "group_name"]
