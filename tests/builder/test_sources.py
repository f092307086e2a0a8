import io
import tarfile
import zipfile

import pytest

from buildkit import BuildFailedError, InputError
from buildkit.builder.source.archives import unpack
from buildkit.builder.source.patches import apply_patch
from buildkit.builder.source.prebuilt import remove_prebuilt
from buildkit.builder.source.tree import copy_folder
from tests.support.projects import write_tree


def tar_with(path, name, link=None):
    member = tarfile.TarInfo(name)
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    return path


@pytest.mark.parametrize(
    ("name", "link"), [("a/../../out", None), ("{}/out", None), ("a/b", "../../out"), ("a/b", "{}")]
)
def test_members_cannot_escape(tmp_path, name, link):
    archive = tar_with(tmp_path / "a.tar.gz", name.format(tmp_path), link and link.format(tmp_path))
    with pytest.raises(InputError, match="unsafe member"):
        unpack(archive, tmp_path / "in")
    assert not (tmp_path / "out").exists()


def test_zip_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("top/file", "text")
    assert (unpack(tmp_path / "a.zip", tmp_path / "in") / "file").read_text() == "text"
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("../out", "")
    with pytest.raises(InputError, match="unsafe member"):
        unpack(tmp_path / "a.zip", tmp_path / "again")


@pytest.mark.parametrize("kept", [0, 30])
def test_a_truncated_archive(cli, tmp_path, kept):
    archive = tar_with(tmp_path / "a.tar.gz", "a/b")
    archive.write_bytes(archive.read_bytes()[:kept])
    result = cli("wheel", archive, "--dry-run")
    assert result.returncode == 2
    assert "damaged" in result.stderr


def test_gigabytes_of_zeros_are_refused_at_once(cli, tmp_path):
    with (tmp_path / "a.tar.gz").open("wb") as file:
        file.truncate(3 << 30)
    result = cli("wheel", tmp_path / "a.tar.gz", "--dry-run", timeout=60)
    assert (result.returncode, "damaged" in result.stderr) == (2, True)


def test_leftovers_and_stale_libraries_are_not_copied(context, tmp_path):
    names = ["a.c", "a.some", "lib/libold.so", "lib/libold.so.1", "vendor/libkept.so"]
    names += [".venv/pyvenv.cfg", "build/CMakeCache.txt", "build/a.o", "out/a.whl", "out/b.py"]
    names += ["src/CMakeCache.txt", "src/package/__init__.py"]
    source, copy = write_tree(tmp_path / "source", dict.fromkeys(names, "")), tmp_path / "copy"
    write_tree(source, {"Makefile": "libold.so: a.c\nlibkept.so: a.c"})
    links = {
        "absolute.c": source / "a.c",
        "lib/near.c": "../lib/../a.c",
        "up": "..",
        "loop": "loop",
    }
    for name, text in links.items():
        (source / name).symlink_to(text)
    copy_folder(context.writing_to(source / "out"), source, copy)
    assert remove_prebuilt(copy, keep=["vendor/*"]) == ["lib/libold.so", "lib/libold.so.1"]
    files = {path.name for path in copy.rglob("*") if path.is_file()} - {"Makefile"}
    assert files == {"a.c", "a.some", "absolute.c", "near.c", "libkept.so", "b.py", "__init__.py"}
    assert (copy / "absolute.c").resolve() == copy / "a.c"
    assert str((copy / "lib/near.c").readlink()) == links["lib/near.c"]


@pytest.mark.parametrize(
    ("name", "size", "limit"),
    [
        ("top/data", 17 << 30, "16 GiB"),
        ("top/PKG-INFO", 1 << 30, "32 MiB"),
        ("top/" + "a/" * 2000 + "b", 0, "100 levels"),
    ],
    ids=["size", "metadata", "nesting"],
)
def test_an_archive_beyond_the_limits_is_refused_by_its_headers(cli, tmp_path, name, size, limit):
    member = tarfile.TarInfo(name)
    member.size = size
    (tmp_path / "a.tar").write_bytes(member.tobuf() + bytes(1024))
    result = cli("wheel", tmp_path / "a.tar", "--dry-run")
    assert (result.returncode, f"limit of {limit}" in result.stderr) == (2, True)


@pytest.mark.toolchain
@pytest.mark.parametrize("source_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("patch_ending", ["\n", "\r\n"])
def test_a_patch_applies_whatever_the_line_endings(context, tmp_path, source_ending, patch_ending):
    source, patch = tmp_path / "a.c", tmp_path / "fix.patch"
    source.write_text("one\ntwo\n", newline=source_ending)
    text = "--- a/a.c\n+++ b/a.c\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n"
    patch.write_text(text, "utf-8-sig", newline=patch_ending)
    apply_patch(context, patch, tmp_path)
    assert source.read_bytes().decode() == f"one{source_ending}2{source_ending}"
    source.write_text("uno\ntwo\n")
    with pytest.raises(BuildFailedError, match=r"fix\.patch does not apply"):
        apply_patch(context, patch, tmp_path)
