"""Whatever has happened to a patch's line ends, each file keeps its own."""

import subprocess

import pytest

from buildkit.builder.source.patches import apply_patch

pytestmark = pytest.mark.toolchain

EDITS = {
    "unix.txt": (b"a\n\nb\n", b"a\n\nB\n"),
    "dos é.txt": (b"a\r\n\r\n-- b\r\n", b"first\r\na\r\n\r\n++ b\r\n"),
    "mixed.txt": (b"a\r\nb\nc\r\nd\n", b"a\r\nB\nc\r\nnew\r\nd\n"),
    "unended.txt": (b"a\r\nb", b"a\r\nB\r\nc"),
    "latin.txt": (b"caf\xe9\r\n", b"th\xe9\r\n"),
    "gone.txt": (b"a\r\n", None),
    "start.sh": (None, b"#!/bin/sh\n"),
}
# Only a patch that is as diff wrote it can tell of these.
ON_PURPOSE = {"start.bat": (None, b"echo\r\n"), "converted.txt": (b"a\r\n", b"a\n")}


@pytest.mark.parametrize("ending", [None, b"\n", b"\r\n"])
def test_each_file_keeps_its_line_ends(context, tmp_path, ending):
    edits = EDITS if ending else EDITS | ON_PURPOSE
    for side, folder in enumerate((tmp_path / "a", tmp_path / "b")):
        folder.mkdir()
        for name, contents in edits.items():
            if contents[side]:
                (folder / name).write_bytes(contents[side])
    diff = ["git", "diff", "--no-index", "--no-prefix", "--no-renames", "a", "b"]
    patch = subprocess.run(diff, cwd=tmp_path, capture_output=True).stdout
    if ending:
        patch = patch.replace(b"\r\n", b"\n").replace(b"\n", ending)
    (tmp_path / "x.patch").write_bytes(patch)
    apply_patch(context, tmp_path / "x.patch", tmp_path / "a")
    patched = {file.name: file.read_bytes() for file in (tmp_path / "a").iterdir()}
    assert patched == {name: new for name, (_, new) in edits.items() if new}
