"""The weaker check, for machines that forbid namespaces: the target's libc among host files."""

import json
import re
import sys
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import inside
from buildkit.sandbox.bubblewrap import Launch
from buildkit.sandbox.qemu import emulated
from buildkit.sandbox.system import SEARCH_PATH_FILE, System

_BUILT_IN_SEARCH_PATH = re.compile(rb"/(etc/ld\.so\.cache|(usr/)?lib[\w/-]*/)(?=\0)")


def isolated_loader(context: Context, system: System, *, on_musl: bool) -> Path:
    """The target's loader, with its cache and default folders renamed to ones that don't exist.

    Otherwise it would quietly supply the host's copy of any library that the target lacks.
    """
    original = inside(system.root, system.interpreter)
    place = f"lib/{original.name}" if on_musl else original.name

    def fill(entry: Path) -> None:
        content = _BUILT_IN_SEARCH_PATH.sub(lambda at: b"/-" + at[0][2:], original.read_bytes())
        if on_musl:  # it takes its folders from a file
            content = original.read_bytes()
            for folder in ("etc", "lib"):
                (entry / folder).mkdir()
            (entry / SEARCH_PATH_FILE).write_text("/-\n")
        (entry / place).write_bytes(content)
        (entry / place).chmod(0o755)

    return context.cached("sandbox", f"loader-{system.root.name}", fill) / place


def command(launch: Launch, loader: Path) -> list[str]:
    libdir = str(inside(launch.system.root, launch.system.libdir))
    if re.search("[:;]", libdir):
        raise InputError(
            f"The loader cannot search {libdir}, since it reads ':' and ';' as separators.",
            "Set BUILDKIT_HOME to a folder without them.",
        )
    environment = launch.environment | {"LD_LIBRARY_PATH": libdir}
    argv = launch.argv
    # Python and Java already name this loader, and would fail if started through it.
    if facts_of(Path(argv[0])).interpreter != str(loader):
        argv = [str(loader), *argv]
    if launch.emulator:
        argv, environment = emulated(str(launch.emulator), argv, environment)
    request = {"argv": argv, "environment": environment, "filter_fd": launch.filter_fd}
    worker = Path(__file__).parent / "guest/seccomp.py"
    return [sys.executable, "-P", "-S", "-X", "utf8", str(worker), json.dumps(request)]
