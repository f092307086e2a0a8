"""What the runtimes' Conan recipes share: getting the archives in sources.toml."""

import shutil
import tarfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

from conan import ConanFile
from conan.errors import ConanException
from conan.tools.files import download

EXPORTS = ("runtime_sources.py", "sources.toml")


def fetch(
    recipe: ConanFile, name: str, version: str | None = None, only: Sequence[str] = ("",)
) -> None:
    """Unpack the paths that start with one of `only` into the folder `name`."""
    releases = tomllib.loads(Path(recipe.recipe_folder, "sources.toml").read_text())[name]
    source = releases[version or next(iter(releases))]
    places = [(source["url"], source["sha256"])]
    if "debian" in source:
        places += [
            (f"{mirror}/pool/{part}/{source['debian']}", source.get("debian_sha256", places[0][1]))
            for mirror in recipe.conf.get("user.buildkit:apt_mirrors", default=[])
            for part in ("main", "universe")  # Ubuntu has musl in the second
        ]
    for url, sha256 in places:
        try:
            download(recipe, url, "archive", sha256=sha256, retry=0)
            break
        except ConanException as error:
            recipe.output.warning(str(error))
    else:
        raise ConanException(f"All downloads from {[url for url, _ in places]} failed.")
    with tarfile.open("archive") as archive:
        for member in archive:
            inner = member.name.partition("/")[2]
            if member.isfile() and inner.startswith(tuple(only)):
                member.name = f"{name}/{inner}"
                archive.extract(member, **_SAFELY)
    Path("archive").unlink()


def keep_licence(recipe: ConanFile, name: str, *files: str) -> None:
    """Copy licence texts from the source folder `name` into the package's share/licenses."""
    (folder := Path(recipe.package_folder, "share/licenses", name)).mkdir(parents=True)
    for file in files:
        shutil.copy(Path(recipe.build_folder, name, file), folder)


def processor(recipe: ConanFile) -> str:
    """Return the target's processor as compilers name it: x86_64 or aarch64."""
    return str(recipe.settings.arch).replace("armv8", "aarch64")


def machines(recipe: ConanFile) -> str:
    """Return configure's options for a cross build, in which it runs nothing that it compiles."""
    return f"--build=x86_64-build-linux-musl --host={processor(recipe)}-unknown-linux-musl"


def without_paths(recipe: ConanFile) -> str:
    """Flags that keep Conan's folders, whose names are random, out of the binaries."""
    folders = (recipe.source_folder, recipe.build_folder)
    return " ".join(f"-ffile-prefix-map={folder}={recipe.name}" for folder in folders)


_SAFELY = {"filter": "data"} if hasattr(tarfile, "data_filter") else {}
