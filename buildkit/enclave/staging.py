"""The tree that goes into the image: a Python, the packages, and the application."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.audit.targets import GLIBC_OWN_NAME
from buildkit.binary import read_artifact
from buildkit.core.context import Context
from buildkit.core.epoch import source_date_epoch
from buildkit.core.errors import InputError
from buildkit.core.files import inside, remove_tree
from buildkit.sandbox.environment import Sandbox
from buildkit.sandbox.interpreter import PREFIX, site_packages
from buildkit.sandbox.libraries import with_dependencies
from buildkit.sandbox.system import stand_in_folder
from buildkit.toolchain.pythons import get_python

APP = "/app"
SCRIPT = f"{APP}/main.py"
LIBRARIES = f"{PREFIX}/lib"
# glibc opens these itself: to look names up, and to unwind a thread that exits.
_OPENED_BY_LIBC = ("libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2")
_UNWINDER = "libgcc_s.so.1"
_LITTER = shutil.ignore_patterns("__pycache__", ".complete", ".files.json", ".inputs.json")
# For developers, or for a screen. Relative to the standard library.
_UNUSABLE = ("test", "ensurepip", "config-*", "idlelib", "tkinter", "*/_tkinter.*", "../libt[ck]*")


@dataclass(frozen=True)
class Staged:
    root: Path
    from_libc: tuple[str, ...]
    """The libraries that must come from Occlum's own glibc."""


def stage(
    context: Context, sandbox: Sandbox, script: str, includes: Sequence[Path], root: Path
) -> Staged:
    """Its bytes and times depend on neither this machine nor the clock."""
    prefix = inside(root, PREFIX)
    shutil.copytree(sandbox.prefix, prefix, symlinks=True, ignore=_LITTER)
    _settle_python(context, sandbox, prefix)
    inside(root, APP).mkdir()
    inside(root, SCRIPT).write_text(script, "utf-8")
    for path in includes:
        _include(path, inside(root, APP) / Path(os.path.normpath(path.absolute())).name)

    needed = {name for binary in read_artifact(root).binaries for name in binary.elf.needed}
    others = {name for name in needed if not GLIBC_OWN_NAME.fullmatch(name)} | {_UNWINDER}
    # `occlum init` would take these from the host, and so make each host's image another one.
    for name, source in with_dependencies(others, [stand_in_folder(context)]).items():
        if not (copy := inside(root, LIBRARIES) / name).exists():
            shutil.copyfile(source, copy)
    system = sandbox.system
    libc = with_dependencies(needed - others, [inside(system.root, system.libdir)])
    for path in (root, *root.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)
        os.utime(path, (source_date_epoch(),) * 2, follow_symlinks=False)
    return Staged(root, tuple(sorted({*libc, *_OPENED_BY_LIBC} - {Path(system.interpreter).name})))


def _settle_python(context: Context, sandbox: Sandbox, prefix: Path) -> None:
    python = get_python(context, sandbox.python)
    # The sandbox's copy has been through patchelf, and Occlum may refuse moved program headers.
    shutil.copyfile(python.executable, prefix / "bin" / python.executable.name)
    packages = site_packages(prefix, python.version)
    for path in [path for pattern in _UNUSABLE for path in packages.parent.glob(pattern)]:
        remove_tree(path)
    for path in prefix.rglob("*"):
        if path.is_file() and not path.is_symlink() and not path.is_relative_to(packages):
            _replace_prefix(path, os.fsencode(python.prefix))


def _replace_prefix(path: Path, old: bytes) -> None:
    """conda wrote the cache's path into it. In a binary, every string must keep its length."""
    content, new = path.read_bytes(), PREFIX.encode()
    if old in content and b"\0" in content:
        strings = re.compile(re.escape(old) + rb"[^\0]*")
        path.write_bytes(
            strings.sub(lambda s: s[0].replace(old, new).ljust(len(s[0]), b"\0"), content)
        )
    elif old in content:
        path.write_bytes(content.replace(old, new))


def _include(source: Path, copy: Path) -> None:
    if copy.exists():
        raise InputError(f"Two things would be {APP}/{copy.name} in the image.", "Rename one.")
    if source.is_dir():
        shutil.copytree(source, copy, ignore=_LITTER)
    else:
        shutil.copy(source, copy)
