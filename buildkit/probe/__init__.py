"""Describe a machine, a root file system or a saved image as a profile."""
