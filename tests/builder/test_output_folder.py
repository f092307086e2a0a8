"""What a build may replace in its output folder."""

import pytest

from buildkit import InputError, build_wheel
from tests.support.backends import by_setuptools
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain


def test_only_the_same_targets_own_wheel_is_replaced(tmp_path):
    def build(profile, text):
        files = {"pyproject.toml": by_setuptools(), "tiny/__init__.py": text}
        return build_wheel(write_tree(tmp_path / "p", files), profile, test=False, output=dist)

    dist = tmp_path / "dist"
    first = build("manylinux_2_17", "A = 1")
    before = first.path.read_bytes(), first.report.read_bytes()
    other = build("manylinux_2_28", "A = 1")
    assert other.path == dist / "manylinux_2_28" / first.path.name
    assert (first.path.read_bytes(), first.report.read_bytes()) == before
    assert build("manylinux_2_17", "A = 2").path == first.path
    assert first.path.read_bytes() != before[0]

    first.report.write_text(first.report.read_text().replace('"schema": 1', '"schema": 2'))
    with pytest.raises(InputError, match="newer than this buildkit"):
        build("manylinux_2_17", "A = 2")
    first.report.write_text(first.report.read_text().replace('"schema": 2', '"schema": 1'))

    for file in (first.path, first.report):
        file.write_text("mine")
        with pytest.raises(InputError, match=f"{file.name} would be replaced"):
            build("manylinux_2_17", "A = 2")
        assert file.read_text() == "mine"
        file.unlink()
