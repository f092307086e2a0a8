"""The one way to Python indexes: finding files, resolving for a target, and installing."""

from buildkit.packages.caching import cached_packages
from buildkit.packages.request import Given, Request, group_name
from buildkit.packages.sdists import fetch_sdist

__all__ = ["Given", "Request", "cached_packages", "fetch_sdist", "group_name"]
