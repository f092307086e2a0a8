"""Fixing a wheel or a jar without a rebuild: bundled libraries, rpaths and tags."""

from buildkit.repair.wheel import Repaired, repair_wheel

__all__ = ["Repaired", "repair_wheel"]
