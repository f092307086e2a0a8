"""METADATA and PKG-INFO, read as packaging reads them."""

import pytest
from packaging.metadata import parse_email

from buildkit.binary.wheel import Metadata, parse_metadata

TEXT = """\
Metadata-Version: 2.1
name: Démo_x
License: Long.
\t
        Requires-Dist: part-of-the-licence
Version: 1.0
Requires-Python: >=3.9
Requires-Dist: numpy
Requires-Dist: scipy;
  extra == "all"

Requires-Dist: part-of-the-description
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_folded_fields_and_the_description(line_end):
    raw = TEXT.replace("\n", line_end).encode()
    theirs, _ = parse_email(raw)
    requirements = tuple(each.replace(line_end, "") for each in theirs["requires_dist"])
    assert len(requirements) == 2
    assert parse_metadata(raw) == Metadata(
        theirs["name"], theirs["version"], theirs["requires_python"], requirements
    )


@pytest.mark.parametrize("raw", [b"", b"\xff\0 no fields"])
def test_absent_fields_are_empty(raw):
    assert parse_metadata(raw) == Metadata("", "", "", ())
