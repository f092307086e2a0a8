"""Unpacking a wheel, and packing it again so that equal contents give equal bytes."""

import csv
import hashlib
import io
import re
import stat
import time
import zipfile
from collections.abc import Iterable
from pathlib import Path

from buildkit.binary.streams import CHUNK_BYTES
from buildkit.binary.wheel import WheelName, record_digest
from buildkit.binary.zips import open_zip
from buildkit.core.epoch import DEFAULT_EPOCH, source_date_epoch
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text

_UNIX = 3
_REPLACED_HEADER = re.compile(r"(tag|root-is-purelib)\s*:", re.IGNORECASE)


def unpack(wheel: Path, tree: Path) -> None:
    with open_zip(wheel) as archive:
        for name, entry in archive.members.items():
            file = tree / name
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("xb") as written:
                    written.writelines(archive.chunks(name))
            except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
                raise InputError(
                    f"{wheel} cannot be unpacked: {name!r} clashes with another name in it.",
                    "Pack it again.",
                ) from error
            file.chmod(_mode(entry.external_attr >> 16))


def pack(tree: Path, dist_info: str, name: WheelName, wheel: Path) -> None:
    """Write the tree as a wheel with the tags of `name`, and a new RECORD."""
    _retag(tree / dist_info / "WHEEL", name)
    record = f"{dist_info}/RECORD"
    members = {path.relative_to(tree).as_posix() for path in tree.rglob("*") if path.is_file()}
    members -= {record, f"{record}.jws", f"{record}.p7s"}  # a signature of the old one is void
    table = io.StringIO()
    rows = csv.writer(table, lineterminator="\n")
    with zipfile.ZipFile(wheel, "w") as archive:
        for member in _metadata_last(members, dist_info):
            rows.writerow(add_file(archive, member, tree / member))
        rows.writerow((record, "", ""))
        archive.writestr(_entry(record, 0), table.getvalue())


def pack_new(
    tree: Path, name: str, version: str, platform: str, requirements: Iterable[str], output: Path
) -> Path:
    """Give `tree` its metadata, and write it into `output` as a wheel for any Python 3."""
    stem = f"{name.replace('-', '_')}-{version}"
    (dist_info := tree / f"{stem}.dist-info").mkdir(parents=True)
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Requires-Dist: {each}" for each in requirements]
    (dist_info / "METADATA").write_text("".join(f"{each}\n" for each in headers), "utf-8")
    (dist_info / "WHEEL").write_text("Wheel-Version: 1.0\nGenerator: buildkit\n")
    wheel = output / f"{stem}-py3-none-{platform}.whl"
    pack(tree, dist_info.name, WheelName.of(wheel), wheel)
    return wheel


def _retag(file: Path, name: WheelName) -> None:
    lines = decode_text(file.read_bytes()).splitlines()
    kept = [line for line in lines if line.strip() and not _REPLACED_HEADER.match(line)]
    kept.append(f"Root-Is-Purelib: {str(name.platforms == ('any',)).lower()}")
    kept += [f"Tag: {tag}" for tag in name.tags]
    file.write_bytes("".join(f"{line}\n" for line in kept).encode())


def _metadata_last(members: Iterable[str], dist_info: str) -> list[str]:
    return sorted(members, key=lambda member: (member.startswith(f"{dist_info}/"), member))


def add_file(archive: zipfile.ZipFile, member: str, file: Path) -> tuple[str, str, int]:
    status = file.stat()
    entry = _entry(member, status.st_mode)
    entry.file_size = status.st_size  # tells zipfile whether it needs ZIP64
    hasher = hashlib.sha256()
    with file.open("rb") as source, archive.open(entry, "w") as packed:
        while chunk := source.read(CHUNK_BYTES):
            hasher.update(chunk)
            packed.write(chunk)
    return member, record_digest("sha256", hasher.digest()), status.st_size


def _entry(member: str, mode: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(member, time.gmtime(max(source_date_epoch(), DEFAULT_EPOCH))[:6])
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.create_system = _UNIX
    entry.external_attr = (stat.S_IFREG | _mode(mode)) << 16
    return entry


def _mode(mode: int) -> int:
    return 0o755 if mode & 0o111 else 0o644
