"""The old place of two functions in api.py."""

from buildkit.builder.api import fetch_inputs, lock_inputs

__all__ = ["fetch_inputs", "lock_inputs"]
