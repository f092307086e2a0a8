"""Mending what can be mended in a wheel without a rebuild."""

from buildkit.repair.wheel import Repaired, repair_wheel

__all__ = ["Repaired", "repair_wheel"]
