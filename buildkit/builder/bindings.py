"""Moved to drivers/library.py."""

from buildkit.builder.drivers.library import bindings_of, fetch_java_side

__all__ = ["bindings_of", "fetch_java_side"]
