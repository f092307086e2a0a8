"""Moved to `records.digests`."""

from buildkit.records.digests import profile_digest

__all__ = ["profile_digest"]
