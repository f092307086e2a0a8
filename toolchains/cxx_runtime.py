"""Load a new libstdc++ before any extension module can load the system's old one.

A process has one library of each soname, and the first to be loaded stays. A .pth file imports this
when Python starts. Where .pth files do not run, as on PYTHONPATH, import it before anything else.
"""

# Importing pathlib would slow every start of Python.
# ruff: noqa: PTH118, PTH120, PTH123

import os
import sys

SONAME = "libstdc++.so.6"
RELEASE = 0  # buildkit writes here the N of its libstdc++.so.6.0.N


def newer_copies():
    """Return the machine's own copies that are newer than ours, the newest first."""
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), sys.base_prefix + "/lib"]
    files = [os.path.join(folder, SONAME) for folder in folders if folder]
    try:
        with open("/etc/ld.so.cache", "rb") as cache:
            listed = os.fsdecode(cache.read()).split("\0")
    except OSError:
        listed = []
    files += [name for name in listed if name.endswith("/" + SONAME)]
    numbers = {file: os.path.realpath(file).rpartition(".so.6.0.")[2] for file in files}
    releases = {file: int(number) for file, number in numbers.items() if number.isdigit()}
    return sorted((f for f in releases if releases[f] > RELEASE), key=releases.get, reverse=True)


def load():
    """Keep the copy that the process has, since a second one would crash it, or load the newest."""
    try:
        from _ctypes import dlopen
    except ImportError:
        return  # backported modules still find ours by their rpath
    ours = os.path.join(os.path.dirname(__file__), SONAME)
    for file, mode in [(SONAME, os.RTLD_NOLOAD), *((each, 0) for each in [*newer_copies(), ours])]:
        try:
            dlopen(file, os.RTLD_NOW | mode)
            return
        except OSError:
            continue


load()
