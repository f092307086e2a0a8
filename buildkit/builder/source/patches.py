"""Apply a recipe's patches, whatever line endings they and the files that they edit have."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import read_text
from buildkit.network import conda

_OPTIONS = ("--strip=1", "--forward", "--batch", "--fuzz=0", "--binary", "--no-backup-if-mismatch")
# A line, with the remark "\ No newline at end of file" if that follows it.
_LINE = re.compile(rb".*\n(?:\\ .*\n)?|.+")
_HEADER = re.compile(rb'(---|\+\+\+) (?:"(.*)"|([^\t\n]*))')
_HUNK = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_SAVED_AS_CRLF = re.compile(rb"^--- .*\r\n\+\+\+ .*\r\n@@ ", re.MULTILINE)


def apply_patch(context: Context, patch: Path, folder: Path) -> None:
    """Apply `patch` whole or not at all, with the line endings that the source has."""
    as_utf8 = read_text(patch).encode()  # for one that an editor has saved in another encoding
    failures = []
    with context.scratch() as scratch:
        command = [str(conda.program(context, "patch")), *_OPTIONS, f"--input={scratch / 'patch'}"]
        for variant in (patch.read_bytes().removeprefix(codecs.BOM_UTF8), as_utf8):
            (scratch / "patch").write_bytes(_match_line_endings(variant, folder))
            result = process.run([*command, "--dry-run"], cwd=folder)
            if result.ok and (result := process.run(command, cwd=folder)).ok:
                return
            failures.append(result)
    raise BuildFailedError(
        f"The patch {patch} does not apply to this source:\n{failures[-1].tail(6)}",
        "Build a version that the recipe lists, or update the patch in a copy of the recipe.",
    )


def _match_line_endings(patch: bytes, folder: Path) -> bytes:
    """Return the patch with the line endings of the files in `folder` that it edits.

    Hunks that already match stay as they are, and so do new files.
    """
    if _SAVED_AS_CRLF.search(patch):  # by an editor or a checkout: diff ends its headers in LF
        patch = patch.replace(b"\r\n", b"\n")
    lines: Iterator[bytes] = iter(_LINE.findall(patch))
    fitted: list[bytes] = []
    source: list[bytes] = []
    for line in lines:
        fitted.append(line)
        if header := _HEADER.match(line):
            source = _lines_of(_patched_file(header, folder)) or (
                source if header[1] == b"+++" else []
            )
        elif hunk := _HUNK.match(line):
            start, old, new = map(int, hunk.groups(b"1"))
            fitted += _match_hunk(_take_hunk(lines, old, new), source, start - 1)
    return b"".join(fitted)


def _patched_file(header: re.Match[bytes], folder: Path) -> Path:
    # Git quotes unusual names as C does.
    name = (
        header[2].decode("unicode_escape", "ignore").encode("latin-1") if header[2] else header[3]
    )
    return folder / os.fsdecode(name or b"").partition("/")[2]


def _lines_of(file: Path) -> list[bytes]:
    return re.findall(rb".*\n|.+", file.read_bytes()) if file.is_file() else []


def _take_hunk(lines: Iterator[bytes], old: int, new: int) -> list[bytes]:
    """Take the lines of one hunk, whose header counts `old` and `new` lines."""
    hunk = []
    while (old > 0 or new > 0) and (line := next(lines, b"")):
        hunk.append(b" \n" if line == b"\n" else line)  # editors strip that space
        old -= not line.startswith(b"+")
        new -= not line.startswith(b"-")
    return hunk


def _match_hunk(hunk: list[bytes], source: list[bytes], start: int) -> list[bytes]:
    """Return a hunk with the line endings of the place in `source` that it edits.

    An old line ends as it does in the source, and a new one as the old line before it.
    """
    old = [line[1:] for line in hunk if not line.startswith(b"+")]
    wanted, texts = list(map(_without_ending, old)), list(map(_without_ending, source))
    places = [at for at in range(len(texts)) if old and texts[at : at + len(old)] == wanted]
    if not places:
        return hunk
    at = min(places, key=lambda at: abs(at - start))
    found = source[at : at + len(old)]
    if all(map(bytes.startswith, old, found)):
        return hunk
    fitted, reference = [], found[0]
    for line in hunk:
        if not line.startswith(b"+") and (original := found.pop(0)).endswith(b"\n"):
            reference = original
        ending = b"\r\n" if reference.endswith(b"\r\n") else b"\n"
        fitted.append(line if b"\n\\" in line else _without_ending(line) + ending)
    return fitted


def _without_ending(line: bytes) -> bytes:
    return line.partition(b"\n")[0].removesuffix(b"\r")
