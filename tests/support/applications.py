"""Applications as teams keep them: project files, local libraries, repositories and locks."""

import json
import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from tests.support.indexes import project_files


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")


def project(*dependencies, name="app", version="1", more=""):
    """The text of a pyproject.toml."""
    return (
        f'[project]\nname = "{name}"\nversion = "{version}"\nrequires-python = ">=3.11"\n'
        f"dependencies = {json.dumps(dependencies)}\n{more}\n"
    )


def library(folder, *dependencies, version="0.1", more="", build_requires=()):
    """A project named like its folder, which builds with no backend from an index."""
    folder = Path(folder).absolute()
    files = project_files(folder.parent, folder.name, version, build_requires)
    table = project(*dependencies, name=folder.name, version=version, more=more)
    files["pyproject.toml"] += f"\n{table}".encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def commit(folder, tag):
    """Make the folder a repository, and return the commit's id."""
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org"]
    for command in ("init -q", "add .", "commit -qm 1", f"tag {tag}"):
        subprocess.run([*git, *command.split()], cwd=folder, check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def uv_lock(folder="."):
    """Lock with real uv, against the index that the test has set for pip, if any."""
    index = os.environ.get("PIP_INDEX_URL")
    env = os.environ | ({"UV_DEFAULT_INDEX": index} if index else {})
    options = ["--quiet", "--no-cache", f"--python={sys.executable}"]
    subprocess.run([find_uv_bin(), "lock", *options], cwd=folder, env=env, check=True)


def releases(house):
    return sorted(map(str, house.packages))
