"""Running builds, and making further homes cheaply."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

from buildkit import Context
from buildkit.core.files import remove_tree

OLD_GLIBC = ("--profile", "manylinux_2_17")
# What stays is named, and not what goes, so that a new or renamed cache cannot stay warm unseen.
FETCHED = ("downloads", "environments", "sandbox", "toolchains")


def build_all(cli, *arguments, **options):
    """Each wheel's JSON, with what the command said on the way as `stderr`."""
    result = cli("wheel", *arguments, "--format", "json", **options)
    assert result.returncode == 0, result.stderr
    return [each | {"stderr": result.stderr} for each in json.loads(result.stdout)["wheels"]]


def build(cli, *arguments, **options):
    (wheel,) = build_all(cli, *arguments, **options)
    return wheel


def evaluate(cli, wheel, expression, *options):
    code = f"import tiny; print({expression})"
    result = cli("run", *options, "--with", wheel["path"], "--", "python", "-c", code)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def extract(wheel, pattern, folder):
    """The one file of the wheel that matches."""
    zipfile.ZipFile(wheel["path"]).extractall(folder)
    (file,) = folder.rglob(pattern)
    return file


def new_home(home: Path) -> dict[str, Path]:
    """The environment for a home that has only the usual one's downloads."""
    home.mkdir()
    (home / "downloads").symlink_to(Context().folder("downloads"))
    return {"BUILDKIT_HOME": home}


def forget_compiled(env):
    """Leave such a home its toolchains and nothing that it has compiled."""
    for part in env["BUILDKIT_HOME"].iterdir():
        if part.name not in FETCHED:
            remove_tree(part)


def call(wheel, expression):
    """Of the wheel's libtiny.so, on this machine's libc and in a process of its own."""
    code = (
        "import ctypes, sys, tempfile, zipfile; folder = tempfile.TemporaryDirectory();"
        "file = zipfile.ZipFile(sys.argv[1]).extract('tiny/libtiny.so', folder.name);"
        f"print(ctypes.CDLL(file).{expression})"
    )
    return int(subprocess.check_output([sys.executable, "-c", code, wheel]))


def contents(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name: opened.read(name) for name in opened.namelist()}
