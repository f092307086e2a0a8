"""Set up what a build needs beside its source: the toolchain, a Python, libraries and tools."""
