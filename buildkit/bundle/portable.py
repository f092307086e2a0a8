"""Make a staged tree work at any path on an ordinary system, and write its launcher."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from buildkit.bundle import stage
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import data_folder, inside, read_text, remove_tree
from buildkit.sandbox.installed import add_library_bytecode
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.system import PREFIX, patch_program, site_packages
from buildkit.toolchain.python import get_python, get_target_python

ZONES, _CERTIFICATES = "share/zoneinfo", "ssl/cert.pem"
"""Relative to Python's prefix."""
# These go at the end of two modules of the standard library, so that they hold however Python is
# started, and cost nothing until the module is imported.
_FIND_PREFIX = rf"""

# Added by buildkit: this Python may be moved.
import os, re, sys
for _name, _value in build_time_vars.items():
    if isinstance(_value, str) and "{PREFIX}" in _value:
        build_time_vars[_name] = re.sub(
            r"(?<![^\s:,=IL]){PREFIX}(?![\w.-])", lambda _: sys.base_prefix, _value
        )
_zones = os.path.join(sys.base_prefix, "{ZONES}")
build_time_vars["TZPATH"] = "{stage.ZONES}" if ":" in _zones else _zones
"""
_FIND_CERTIFICATES = f"""

# Added by buildkit: trust the system's certificates, or the bundle's if it has none.
if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
    for _file in (
        "/etc/pki/tls/certs/ca-bundle.crt",
        "{stage.CERTIFICATES}",
        "/etc/ssl/ca-bundle.pem",
        "/etc/ssl/cert.pem",
        os.path.join(sys.base_prefix, "{_CERTIFICATES}"),
    ):
        if os.path.isfile(_file):
            os.environ["SSL_CERT_FILE"] = _file
            break
"""
_ADDITIONS = {"_sysconfigdata*.py": _FIND_PREFIX, "ssl.py": _FIND_CERTIFICATES}
_UNNEEDED = ("*.orig", "turtledemo", "lib2to3/tests", "lib-dynload/_test*", "lib-dynload/*xx[lst]*")
_NOT_PYTHONS_OWN = re.compile(r"^app/|/site-packages/")
_SHEBANG = f"#!{PREFIX}/bin/python\n".encode()
# To Python, the shell's lines are comments. To the shell, a form feed is no space, so its line
# starts with a command that fails quietly. A string here would displace the script's docstring.
_TRAMPOLINE = (
    b"#!/bin/sh\n"
    b'\f# 2>&- || { f=$0; [ -L "$f" ] && f=$(readlink -f -- "$f"); case $f in */*) ;; *) f=./$f;; '
    b'esac; unset PYTHONHOME PYTHONPATH; exec "${f%/*}/python" -s "$f" "$@"; }\n'
)


def make_portable(context: Context, sandbox: Sandbox, staged: stage.Staged) -> None:
    """Make a tree's Python and console scripts independent of its place, and add bytecode."""
    prefix = inside(staged.root, PREFIX)
    library = site_packages(prefix, sandbox.python).parent
    for path in [path for pattern in _UNNEEDED for path in library.glob(pattern)]:
        remove_tree(path)
    for place, in_prefix in ((stage.ZONES, ZONES), (stage.CERTIFICATES, _CERTIFICATES)):
        (prefix / in_prefix).parent.mkdir(exist_ok=True)
        inside(staged.root, place).rename(prefix / in_prefix)
    for folder in ("usr", "etc"):  # the target has its own
        remove_tree(staged.root / folder)
    for pattern, addition in _ADDITIONS.items():
        for module in library.glob(pattern):
            module.write_bytes(module.read_bytes() + addition.encode())
    for script in prefix.glob("bin/*"):
        if script.is_file() and not script.is_symlink():
            with script.open("rb") as file:
                is_python = file.readline(len(_SHEBANG)) == _SHEBANG
            if is_python:
                script.write_bytes(_with_trampoline(script.read_bytes()))
    _link_system_libraries(sandbox, staged)
    python = get_target_python(context, sandbox.python, sandbox.profile)
    edited = fingerprint(python.prefix.name, _ADDITIONS, _UNNEEDED)
    add_library_bytecode(context, get_python(context, sandbox.python), edited, prefix)


def _with_trampoline(script: bytes) -> bytes:
    """Return a console script that the shell hands to the Python beside it."""
    body = script.removeprefix(_SHEBANG)
    declared = re.match(rb"[ \t\f]*#.*?(coding[:=][ \t]*[\w.-]+)", body)  # only line 2 may say it
    return (_TRAMPOLINE[:-1] + b" # " + declared[1] + b"\n" if declared else _TRAMPOLINE) + body


def without_trampoline(content: bytes) -> bytes:
    """Return a file of /python/bin as it is where the tree is the root folder, with no shell."""
    return (
        _SHEBANG + content.split(b"\n", 2)[2] if content.startswith(_TRAMPOLINE[:-1]) else content
    )


def _link_system_libraries(sandbox: Sandbox, staged: stage.Staged) -> None:
    """Let every binary find the libraries beside Python, with no LD_LIBRARY_PATH to inherit.

    Binaries use the executable's DT_RPATH, unless they have a DT_RUNPATH. What those need is
    therefore loaded with the executable.
    """
    executable = inside(staged.root, PREFIX) / "bin" / f"python{sandbox.python}"
    if sandbox.profile.libc.kind == "musl":  # whose loader always uses the executable's
        patch_program(executable, "--set-rpath", "$ORIGIN/../lib")
        return
    added = [each for each in staged.binaries if _NOT_PYTHONS_OWN.search(each.path)]
    needed = {name for each in added if each.elf.runpath for name in each.elf.needed}
    needed -= {each.name for each in added}
    for name in sorted(needed):
        if (inside(staged.root, stage.LIBRARIES) / name).exists():
            patch_program(executable, "--add-needed", name)
    if sandbox.profile.interpreter != sandbox.profile.standard_interpreter:
        patch_program(executable, "--set-interpreter", sandbox.profile.interpreter)


def write_launcher(
    folder: Path, start: Sequence[str], arguments: Sequence[str], variables: Mapping[str, str]
) -> None:
    """Write the launcher. `start` is Python and any script, by their paths in the tree."""
    python, *script = (f'"$buildkit_root"{shlex.quote(path)}' for path in start)
    lines = [
        read_text(data_folder("toolchains") / "launcher.sh").replace("@ROOT@", stage.ROOT).strip(),
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        " ".join(["exec", python, "-s", *script, *map(shlex.quote, arguments), '"$@"\n']),
    ]
    (folder / stage.LAUNCHER).write_text("\n".join(lines), "utf-8")
