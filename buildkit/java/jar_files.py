"""Jars as files: class paths as `java` takes them, and writing a jar reproducibly."""

import os
import re
import shutil
import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from buildkit.binary.artifact import Artifact
from buildkit.binary.jar import JavaFacts
from buildkit.binary.read import read_artifact
from buildkit.binary.zips import open_zip
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, expand_home
from buildkit.repair.wheel import add_file, unpack

MANIFEST = "META-INF/MANIFEST.MF"
SUFFIXES = (".jar", ".war")
_SIGNATURE = re.compile(r"META-INF/[^/]+\.(?:SF|RSA|DSA|EC)", re.IGNORECASE)
_NESTED = re.compile(r"(?:BOOT|WEB)-INF/(?:classes/|lib/)")


def is_jar(path: Path | str) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def expand_class_path(texts: Iterable[Path | str]) -> list[Path]:
    """Return the entries of class paths, which may be joined by ':'.

    DIR/* stands for a folder's jars, as in Java. Here a plain DIR adds its jars too.
    """
    entries: list[Path] = []
    for text in texts:
        parts = [str(text)] if Path(text).exists() else filter(None, str(text).split(os.pathsep))
        for path in map(expand_home, parts):
            folder = path.parent if path.name == "*" else path
            if not folder.exists():
                raise InputError(f"{folder} does not exist.", "Correct the class path.")
            jars = sorted(each for each in folder.glob("*") if each.suffix.lower() == ".jar")
            has_classes = path.name != "*" and (not jars or any(path.rglob("*.class")))
            entries += [path, *jars] if has_classes else jars
    return entries


def with_manifests_class_paths(entries: Iterable[Path]) -> list[Path]:
    """Return the entries, and those that each jar's manifest adds, if they exist."""
    found = {each.resolve(): each for each in entries}
    for jar in (pending := list(found.values())):
        if jar.is_file():
            with open_zip(jar) as archive:
                raw = archive.read(MANIFEST) if MANIFEST in archive.members else b""
            lines = re.findall(r"(?im)^Class-Path: (.*)", decode_text(raw).replace("\n ", ""))
            for path in (jar.parent / unquote(each) for line in lines for each in line.split()):
                if path.exists() and path.resolve() not in found:
                    pending.append(found.setdefault(path.resolve(), path))
    return pending


def unnested(entries: Iterable[Path], scratch: Path) -> list[Path]:
    """Return the entries, with each Spring Boot jar or web archive unpacked into its parts."""
    found: list[Path] = []
    for number, entry in enumerate({each.resolve(): each for each in entries}.values()):
        if not (entry.is_file() and _has_nested(entry)):
            found.append(entry)
            continue
        unpack(entry, tree := scratch / str(number))
        found += [*tree.glob("*-INF/classes"), *sorted(tree.glob("*-INF/lib/*.jar"))]
    return found


def _has_nested(jar: Path) -> bool:
    with open_zip(jar) as archive:
        return any(map(_NESTED.match, archive.members))


def read_class_path(entries: Iterable[Path]) -> list[Artifact]:
    """Read each entry. A folder of classes counts as a jar."""
    return [
        _as_jar(each) if each.kind == "folder" else each for each in map(read_artifact, entries)
    ]


def _as_jar(folder: Artifact) -> Artifact:
    names = (each.relative_to(folder.path).as_posix() for each in folder.path.rglob("*"))
    return replace(folder, kind="jar", java=JavaFacts({name: name for name in names}))


def write_jar(jar: Path, files: Mapping[str, Path]) -> None:
    """Write a new jar of `files`, by their names in it. Equal files give equal bytes."""
    with zipfile.ZipFile(jar, "w") as archive:
        # A reader that streams finds the manifest only at the start.
        for name in sorted(files, key=lambda name: (name != MANIFEST, name)):
            add_file(archive, name, files[name])


def copy_jar(original: Path, jar: Path, changed: Mapping[str, Path]) -> Sequence[str]:
    """Copy a jar with `changed` entries, and return the signatures that this made it drop.

    The other entries keep their order and form.
    """
    with zipfile.ZipFile(original) as old, original.open("rb") as file:  # a launch script, if any
        jar.write_bytes(file.read(min((each.header_offset for each in old.infolist()), default=0)))
    with (
        zipfile.ZipFile(original) as old,
        zipfile.ZipFile(jar, "a") as new,
        warnings.catch_warnings(action="ignore"),  # of a repeated name, whose copies are all kept
    ):
        signatures = list(filter(_SIGNATURE.fullmatch, old.namelist())) if changed else []
        for entry in old.infolist():
            if entry.filename not in (*changed, *signatures):
                with old.open(entry) as source, new.open(_like(entry), "w") as copy:
                    shutil.copyfileobj(source, copy)
        for name in sorted(changed):
            add_file(new, name, changed[name])
    return signatures


def _like(entry: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """Return a new entry with the same name, time, compression and mode."""
    copy = zipfile.ZipInfo(entry.filename, entry.date_time)
    copy.compress_type, copy.external_attr = entry.compress_type, entry.external_attr
    copy.file_size = entry.file_size  # tells zipfile whether it needs ZIP64
    return copy
