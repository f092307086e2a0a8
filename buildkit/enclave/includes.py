"""Choose which of the files in --include go into the image, which is not encrypted."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from buildkit.core.context import Context
from buildkit.core.errors import InputError

_PRIVATE_NAME = re.compile(
    r"""
    \.(git|hg|svn|bzr|jj)                                       # version control
    | \.env(rc)?([._-].*|~)? | .*\.env | \.flaskenv             # variables
    | \.(ssh|gnupg|aws|azure|kube|docker|s3cfg|boto|vault-token|\w+_history)
    | [._]netrc | \.(pypirc|npmrc|git-credentials|pgpass|my\.cnf) | pip\.conf | kaggle\.json
    | \.?(credentials|secrets)\.(json|toml|ya?ml|ini) | .*\.tfstate(\.backup)?
    | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | .*\.(key|p12|pfx|jks|keystore|ppk|kdbx)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_EXAMPLE_SUFFIXES = (".example", ".sample", ".template", ".dist")
_PRIVATE_KEYS = (  # apart, since a pattern that starts with plain text is searched for quickly
    # PEM, also inside a string of JSON or code. Code that only mentions the header has no key.
    re.compile(rb"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+[\w+/]"),
    re.compile(rb"PuTTY-User-Key-File-\d: "),
    re.compile(rb"AGE-SECRET-KEY-1\w{58}"),
)
# A SEQUENCE that starts with the version of PKCS #1 or #8, of SEC 1, or of PKCS #12.
_DER_KEY = re.compile(rb"(?s)\x30(?:\x82..|\x81.|.)\x02\x01(?:\x00[\x02\x30]|\x01\x04|\x03\x30)")
_BYTES_SEARCHED = 1 << 20


def list_included(context: Context, paths: Sequence[Path]) -> dict[Path, Path]:
    """Map each file and folder of --include, by its path under /app, to its source.

    What looks private is left out of a folder, with a warning, unless it is named by itself too.
    """
    named = {Path(os.path.normpath(path.absolute())): path for path in paths}
    places = {path.resolve() for path in paths}
    included: dict[Path, Path] = {}
    left_out: list[Path] = []

    def walk(source: Path, parents: frozenset[Path]) -> Iterator[Path]:
        if not (source.is_file() or source.is_dir()) or source.resolve() in parents:
            raise InputError(
                f"{source} is neither a file nor a folder, or is a link that leads to none or "
                "to a folder above it.",
                "Remove it, or include only the files beside it.",
            )
        yield source
        for entry in sorted(source.iterdir()) if source.is_dir() else ():
            if entry.name == "__pycache__":
                continue
            if _is_left_out(entry, places):
                left_out.append(entry)
            else:
                yield from walk(entry, parents | {source.resolve()})

    for absolute, path in named.items():
        if (top := Path(absolute.name)) in included or top == Path("main.py"):
            raise InputError(f"Two things would be /app/{top} in the image.", "Rename one.")
        included |= {top / each.relative_to(path): each for each in walk(path, frozenset())}
        if _PRIVATE_NAME.fullmatch(top.name) or _holds_private_key(path):
            context.warn(f"{path} looks private, and goes into the image, which is not encrypted.")
    if left_out:
        context.warn(
            "These are left out of the image, which is not encrypted, as they may hold secrets: "
            f"{', '.join(map(str, left_out))}.\nTo take one, name it with an --include of its own."
        )
    return included


def _is_left_out(entry: Path, places: set[Path]) -> bool:
    """Return whether an entry of an included folder looks private.

    A link is judged by its target too, and is refused if that lies in none of the `places` that the
    user has named.
    """
    if (real := Path(os.path.realpath(entry))) in places:
        return False
    if _is_private(entry):
        return True
    if not entry.is_symlink() or not entry.exists():
        return False
    holders = [each for each in places if real.is_relative_to(each)]
    if not holders:
        raise InputError(
            f"{entry} is a link to {real}, which is outside what you included.",
            "Replace the link with a copy, remove it, or name its target with --include too.",
        )
    nearest = max(holders, key=lambda each: len(each.parts))
    return any(_is_private(each) for each in (real, *real.parents) if nearest in each.parents)


def _is_private(path: Path) -> bool:
    by_name = _PRIVATE_NAME.fullmatch(path.name) and path.suffix.lower() not in _EXAMPLE_SUFFIXES
    return bool(by_name) or _holds_private_key(path)


def _holds_private_key(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_BYTES_SEARCHED)
    return bool(_DER_KEY.match(start)) or any(each.search(start) for each in _PRIVATE_KEYS)
