"""Applying a recipe's patches."""

import codecs
from pathlib import Path

from buildkit.builder.line_ends import fit_line_ends
from buildkit.core import conda, process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import read_text

_OPTIONS = ("--strip=1", "--forward", "--batch", "--fuzz=0", "--binary", "--no-backup-if-mismatch")


def apply_patch(context: Context, patch: Path, folder: Path) -> None:
    """Apply `patch` whole or not at all, with the line endings that the source has."""
    as_utf8 = read_text(patch).encode()  # for one that an editor has saved in another encoding
    rehearsals = []
    with context.scratch() as scratch:
        command = [str(conda.program(context, "patch")), *_OPTIONS, f"--input={scratch / 'patch'}"]
        for variant in (patch.read_bytes().removeprefix(codecs.BOM_UTF8), as_utf8):
            (scratch / "patch").write_bytes(fit_line_ends(variant, folder))
            result = process.run([*command, "--dry-run"], cwd=folder)
            if result.ok and (result := process.run(command, cwd=folder)).ok:
                return
            rehearsals.append(result)
    raise BuildFailedError(
        f"The patch {patch} does not apply to this source:\n{rehearsals[-1].tail(6)}",
        "Build a version that the recipe lists, or update the patch in a copy of the recipe.",
    )
