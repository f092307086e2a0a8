"""Describing a machine, a root file system or a saved image as a profile."""

from buildkit.probe.root import probe_image, probe_root

__all__ = ["probe_image", "probe_root"]
