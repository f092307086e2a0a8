"""Applying a recipe's patches."""

import re
from pathlib import Path

from buildkit.core import conda, process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import read_text

_OPTIONS = ("--strip=1", "--forward", "--batch", "--fuzz=0", "--binary", "--no-backup-if-mismatch")
_HUNK_LINE = re.compile(r"^(?!--- |\+\+\+ )([ +-].*)$", re.MULTILINE)


def apply_patch(context: Context, patch: Path, folder: Path) -> None:
    """Apply `patch` whole or not at all, with the line endings that the source has."""
    text = read_text(patch)
    rehearsals = []
    with context.scratch() as scratch:
        command = [str(conda.program(context, "patch")), *_OPTIONS, f"--input={scratch / 'patch'}"]
        for variant in (text, _HUNK_LINE.sub("\\1\r", text)):
            (scratch / "patch").write_bytes(variant.encode())
            result = process.run([*command, "--dry-run"], cwd=folder)
            if result.ok and (result := process.run(command, cwd=folder)).ok:
                return
            rehearsals.append(result)
    raise BuildFailedError(
        f"The patch {patch} does not apply to this source:\n{rehearsals[0].tail(6)}",
        "Build a version that the recipe lists, or update the patch in a copy of the recipe.",
    )
