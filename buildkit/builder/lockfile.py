"""Moved to `builder.inputs` and `records.lockfile`."""

from buildkit.builder.inputs import Tools, key_of, with_ledger
from buildkit.records.lockfile import BuildKey as Key
from buildkit.records.lockfile import read_lock, write_lock

__all__ = ["Key", "Tools", "key_of", "read_lock", "with_ledger", "write_lock"]
