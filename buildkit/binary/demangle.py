"""Moved to symbols.py."""

from buildkit.binary.symbols import demangle, identifiers

__all__ = ["demangle", "identifiers"]
